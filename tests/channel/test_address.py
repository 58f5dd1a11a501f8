import socket

import psutil

from paceline.base.address import Address


def test_a_listener_on_every_interface_advertises_one_that_this_machine_has():
    interfaces = psutil.net_if_addrs().values()
    own = {each.address for addresses in interfaces for each in addresses if each.family == socket.AF_INET}
    advertised = Address("0.0.0.0", 7100).advertised(None)
    assert advertised.host in own and advertised.port == 7100


def test_what_the_user_says_is_advertised_as_it_is():
    assert Address("0.0.0.0", 7100).advertised("outside") == ("outside", 7100)
    assert Address("0.0.0.0", 7100).advertised("outside:1") == ("outside", 1)
    assert Address("127.0.0.1", 7100).advertised(None) == ("127.0.0.1", 7100)
