"""Handlers name their patches, and a wrong name fails at once."""

import pytest

import megatron_ntp.compat.megatron_lm  # noqa: F401 - which declares its patches
from megatron_ntp.compat import patches
from megatron_ntp.compat.patches import handled_by, handles


class Tag:
    def __init__(self, label):
        self.label = label

    @handles("evaluate", "BlendedMegatronDatasetBuilder.build")
    def tag(self, stock, text):
        return f"{self.label}({stock(text)})"


def patched(name):
    return patches.dispatcher(name, str.upper)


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


class MisspeltOverride(Tag):
    def tga(self, stock, text): ...


class Undeclared(Tag):
    def train_step(self, stock): ...


class Rival(Tag):
    @handles("evaluate")
    def other(self, stock): ...


class Idle:
    def __init__(self, label): ...


@pytest.mark.parametrize(
    ("handler", "message"),
    [
        (MisspeltOverride, "MisspeltOverride.tga takes `stock`, but has no @handles"),
        (Undeclared, "Undeclared.train_step takes `stock`, but has no @handles"),
        (Rival, "both tag and other handle 'evaluate'"),
        (Idle, "Idle has no method with @handles"),
    ],
)
def test_a_method_that_would_never_be_called_fails_before_anything_is_handled(handler, message):
    with pytest.raises(TypeError, match=message), handled_by(handler("a")):
        pass
    assert patched("evaluate")("x") == "X"
