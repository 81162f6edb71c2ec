"""The option declarations, and the Python signatures that are derived from them."""

import inspect
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import pytest
import tyro

import splatkin
from splatkin.cli.flags import make_command
from splatkin.pipeline.signatures import Help, PythonOnly, expand_method_options, expand_options

# The signatures of version 0.1.0. A later version may add keyword-only parameters.
RELEASED_SIGNATURES = {
    "create": "footage, output=None, *, quality='standard', body=None, person=None, split='train', seed=None, "
    "device='auto'",
    "create_all": "footage, output=None, *, quality='standard', body=None, split='train', seed=None, device='auto'",
    "create_batch": "folder, output, *, quality='standard', body=None, seed=None, device='auto', cpus=None, gpus=None, "
    "ray=None",
    "track_motion": "footage, output=None, *, camera=None, person=None, online=False, adapt='boa', body=None, "
    "overlay=None",
    "render_avatars": "avatars, output, *, motion=None, motion_fps=None, view='auto', camera=None, size=None, "
    "downscale=1, background='white', fps=None, frame=None, device='auto'",
    "view": "avatars, *, motion=None, motion_fps=None, port=0",
    "export_avatar": "avatars, output, *, motion=None, motion_fps=None, fps=None, frame=None, mesh=False, "
    "flat_colors=False",
    "evaluate": "avatar, footage, *, downscale=1, fit_poses=False, renders=None, save_motion=None, body=None, "
    "person=None, split='test', net=None, variant='standard', device='auto'",
    "compare": "a, b, *, net=None, variant='standard', weights=None, heat_map=None, device='auto'",
    "inset_face": "avatar, photos, output=None",
}
RELEASED_INSET_GAN_SIGNATURES = {
    "__init__": "generators=None, *, truncation=0.8, region='box', device='auto'",
    "refine": "body, output=None, parts=('face',)",
    "bodies": "face, output=None, count=4, seed=0",
    "montage": "face, body, output=None",
    "project": "photo, output=None, into='face'",
}


@dataclass(frozen=True)
class ExampleOptions:
    """An example command."""

    name: Annotated[str, Help("The name.")]
    _: KW_ONLY
    count: Annotated[int | PythonOnly["range"], Help("The count.", python="Also accepts a range.")] = 1
    callback: Annotated[PythonOnly["object | None"], Help("A callback.")] = None


def format_parameters(function):
    """Return the positional and the keyword-only parameters of `function`, as text with defaults but no types."""
    positional = []
    keyword_only = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name != "self":
            group = keyword_only if parameter.kind is parameter.KEYWORD_ONLY else positional
            group.append(str(parameter.replace(annotation=parameter.empty)))
    return positional, keyword_only


def assert_accepts_parameters(function, expected_signature):
    expected_positional, _, expected_keyword_only = expected_signature.partition(", *, ")
    positional, keyword_only = format_parameters(function)
    assert ", ".join(positional) == expected_positional
    assert set(expected_keyword_only.replace(",", "").split()) <= set(keyword_only)


def test_expand_options_derives_signature_and_docstring():
    @expand_options(ExampleOptions)
    def get_options(options: ExampleOptions) -> ExampleOptions:
        """Return the options."""
        return options

    assert get_options("a", count=range(3)) == ExampleOptions("a", count=range(3))
    assert format_parameters(get_options) == (["name"], ["count=1", "callback=None"])
    assert get_options.__doc__.startswith("Return the options.\n\nArgs:\n    name: The name.\n")
    assert "count: The count. Also accepts a range." in get_options.__doc__
    with pytest.raises(TypeError):
        get_options("a", 2)


def test_expand_method_options_binds_self():
    class Example:
        @expand_method_options(ExampleOptions)
        def get_arguments(self, options):
            return self, options

    example = Example()
    assert example.get_arguments("a", count=2) == (example, ExampleOptions("a", count=2))
    assert list(inspect.signature(example.get_arguments).parameters) == ["name", "count", "callback"]


def test_command_line_omits_python_only_types_and_fields(capsys):
    def run_example(options: ExampleOptions):
        return options

    command = make_command(run_example)
    assert tyro.cli(command, args=["a", "--count", "2"]).run() == ExampleOptions("a", count=2)
    with pytest.raises(SystemExit):
        tyro.cli(command, args=["--help"])
    help_text = capsys.readouterr().out
    assert "--count INT" in help_text
    assert "range" not in help_text
    assert "callback" not in help_text


@pytest.mark.parametrize("name", RELEASED_SIGNATURES)
def test_public_function_accepts_released_parameters(name):
    assert_accepts_parameters(getattr(splatkin, name), RELEASED_SIGNATURES[name])


@pytest.mark.parametrize("name", RELEASED_INSET_GAN_SIGNATURES)
def test_inset_gan_method_accepts_released_parameters(name):
    assert_accepts_parameters(getattr(splatkin.InsetGAN, name), RELEASED_INSET_GAN_SIGNATURES[name])
