from contextlib import ExitStack

from megatron_ntp.protocol import wire


def test_a_free_port_is_kept_for_the_listener_that_names_it():
    ports = {wire.free_port() for _ in range(300)}
    with ExitStack() as stack:
        others = [stack.enter_context(wire.listen("127.0.0.1")) for _ in range(500)]
        assert len(ports) == 300 and ports.isdisjoint(each.getsockname()[1] for each in others)
    for port in ports:
        wire.listen("", port).close()
