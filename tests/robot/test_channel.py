import socket
import threading
from contextlib import closing

import numpy as np
import pytest

from vla_rl.process import Channel
from vla_rl_robot.driver import Frame


@pytest.fixture
def links():
    ours, theirs = (Channel(each.detach()) for each in socket.socketpair())
    with closing(ours.connection), closing(theirs.connection):
        yield ours, theirs


def test_frames_that_are_larger_than_the_socket_arrive_whole_from_two_threads(links):
    datas = [np.random.default_rng(size).bytes(size) for size in (3_000_000, 0, 7)]
    frames = [Frame(1.5, data, "bgr8", 2, 3, 9) for data in datas]
    threads = [threading.Thread(target=links[0].send, args=((np.arange(3.0), frames),)) for _ in range(2)]
    for thread in threads:
        thread.start()
    for _ in threads:
        array, arrived = links[1].receive()
        assert array.tolist() == [0, 1, 2] and [vars(each) for each in arrived] == [vars(each) for each in frames]
        assert {type(each.data) for each in arrived} == {bytes}
    assert not links[1].waiting()


def test_a_message_that_is_cut_off_and_a_closed_link_are_an_end(links):
    links[0].connection.sendall(bytes(5))
    links[0].connection.close()
    for call in (links[1].receive, links[0].waiting):
        with pytest.raises(EOFError):
            call()
