from paceline_launcher.compose.state import ComposeState


def test_each_container_of_a_service_has_a_number_of_its_own_and_a_successor_takes_it(tmp_path):
    place = ComposeState(tmp_path).place_among
    with place("trainer") as first, place("trainer") as second, place("loader") as other:
        with place("trainer") as third:
            pass
        with place("trainer") as successor:
            assert (first, second, third, successor, other) == (0, 1, 2, 2, 0)
