from paceline.service.interrupts import interrupts_kill


def main() -> None:
    with interrupts_kill():
        from paceline_server import cli
    cli.main()


if __name__ == "__main__":
    main()
