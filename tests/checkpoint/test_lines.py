from paceline.storage.folder import open_folder


def test_the_rest_of_a_line_that_was_being_written_is_no_line(tmp_path):
    with (tmp_path / "log").open("wb", buffering=0) as file:
        file.write(b"one\ntw")
        lines = open_folder(str(tmp_path)).lines("log")
        assert [next(lines), next(lines)] == [b"one\n", b"tw"]
        file.write(b"o\n")
        assert not list(lines)
