"""Handlers name their patches, and a wrong name fails at once."""

import pytest

from megatron_ntp.compat import patches
from megatron_ntp.compat.patches import handled_by, handles


class Tag:
    def __init__(self, label):
        self.label = label

    @handles("evaluate", "BlendedMegatronDatasetBuilder.build")
    def tag(self, stock, text):
        return f"{self.label}({stock(text)})"


def patched(name):
    return patches._dispatcher(name, str.upper)


def test_a_name_that_is_no_patch_fails_when_the_class_is_defined():
    with pytest.raises(LookupError, match=r"no patch 'train_stpe'.* train_step"):

        class Typo:
            @handles("train_stpe")
            def train_step(self, stock): ...


@pytest.mark.parametrize("name", ["evaluate", "BlendedMegatronDatasetBuilder.build"])
def test_later_handlers_wrap_earlier_ones_until_they_leave(name):
    call, other = patched(name), patched("train")
    with handled_by(Tag("first")):
        with handled_by(Tag("second")):
            assert (call("x"), other("x")) == ("second(first(X))", "X")
        assert call("x") == "first(X)"
    assert call("x") == "X"


def test_an_override_takes_the_place_of_the_method_that_was_declared():
    class Twice(Tag):
        def tag(self, stock, text):
            return 2 * super().tag(stock, text)

    with handled_by(Twice("a")):
        assert patched("evaluate")("x") == "a(X)a(X)"
