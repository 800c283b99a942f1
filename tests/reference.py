"""`make reference` writes docs/reference.md from the commands' definitions and the public names."""

import ast
import dataclasses
import importlib.util
import inspect
import re
import typing
from pathlib import Path

import typer.main

import tensorkeep as tk
import tensorkeep.distributed
from tensorkeep.cli.app import COMMANDS, build_app

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
COMMON_FLAGS = ("--output", "--dry-run", "--json", "--storage-option")
COMMON_PARAMETERS = ("self", "progress", "storage_options")
# Read as text, so that the page can be made without their libraries.
INTEGRATIONS = ("integrations.transformers.attach", "integrations.lightning.CheckpointIO")
INTRODUCTION = """\
# Reference

`make reference` writes this page from the code. `--help` and the docstrings say more. Whatever is
not listed here is private.

`f` is a path, a [URL](remote.md) or a binary file. Signatures leave out `storage_options=`, which
goes with any URL, and the `progress=` of long jobs: `True`, or a function of (bytes done, bytes in
all).
"""


def first_sentence(text):
    return re.split(r"(?<=\.) (?=[A-Z`])", " ".join((text or "").split("\n\n")[0].split()))[0]


def flag_line(option):
    value = "" if option.is_flag else f" {option.metavar or option.name.upper()}"
    spelled = ", ".join(option.opts) + value + "..." * option.multiple
    text = option.help.removesuffix(" May be repeated.")
    return f"- `{spelled}` {text}"


def commands():
    top, common, lines = typer.main.get_command(build_app()), {}, []
    for name, command in top.commands.items():
        flags = {each.opts[0]: each for each in command.params if each.opts[0].startswith("-")}
        common |= {flag: flags[flag] for flag in COMMON_FLAGS if flag in flags}
        usage = [each.metavar for each in command.params if each.opts[0] not in flags]
        usage = [word for word in usage if word != "[DST]"] + ["-o DST"] * ("--output" in flags)
        usage += ["[--dry-run]"] * ("--dry-run" in flags)
        lines += ["", f"**`{' '.join([name, *usage])}`** {first_sentence(command.help)}"]
        own = [flag_line(each) for flag, each in flags.items() if flag not in COMMON_FLAGS]
        if repeated := [line for line in own if line in lines]:
            own = [line for line in own if line not in repeated]
            own.append(
                f"- As above: {', '.join(re.search('`--[a-z-]+', x)[0] + '`' for x in repeated)}"
            )
        lines += ["", *own] if own else []
    shared = [flag_line(common[flag]) for flag in COMMON_FLAGS]
    return ["An option with `...` may be repeated. These are shared:", "", *shared, *lines]


def definition(module, name):
    source = Path(importlib.util.find_spec(module).origin).read_text("utf-8")
    return next(node for node in ast.parse(source).body if getattr(node, "name", "") == name)


def signature(name, function):
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    text = re.sub(rf"\b({'|'.join(COMMON_PARAMETERS)})\b[^,]*(, )?", "", ast.unparse(function.args))
    return f"`{name}({text.rstrip(', *')})`"


def name_line(name, node, *, made_by_users=True, own_methods=True):
    summary = first_sentence(ast.get_docstring(node))
    if isinstance(node, ast.FunctionDef):
        return f"- {signature(name, node)} {summary}"
    methods = {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}
    title = signature(name, methods["__init__"]) if made_by_users else f"`{name}`"
    members = [
        f"`{member}`" if each.decorator_list else signature(member, each)
        for member, each in methods.items()
        if own_methods and not member.startswith("_")
    ]
    return f"- {title} {summary}" + f" It has {', '.join(members)}." * bool(members)


def field_types(cls):
    """The public fields of a record, with the text of their annotations."""
    if dataclasses.is_dataclass(cls):
        return {each.name: each.type for each in dataclasses.fields(cls) if each.name[0] != "_"}
    is_record = inspect.isclass(cls) and hasattr(cls, "_fields")
    return typing.get_type_hints(cls) if is_record else {}


def fields_text(cls, without=()):
    """Those of a record inside it follow in brackets."""
    words = []
    for name, annotation in field_types(cls).items():
        if name not in without:
            scope = vars(inspect.getmodule(cls))
            private = [w for w in re.findall(r"\w+", str(annotation)) if w not in tk.__all__]
            inner = [field for word in private for field in field_types(scope.get(word))]
            words.append(name + f"({', '.join(inner)})" * bool(inner))
    return f"`{', '.join(words)}`"


def public_names():
    """The lines of the functions and classes, of the results, and of the errors."""
    names, results, errors = [], [], []
    written = tk.ConvertReport.__base__
    for module, prefix in ((tk, ""), (tensorkeep.distributed, "distributed.")):
        for name in sorted(module.__all__, key=str.lower):
            value = getattr(module, name)
            node = definition(value.__module__, name)
            if inspect.isclass(value) and issubclass(value, Exception):
                others = [
                    each.__name__ for each in value.__bases__ if "Tensorkeep" not in str(each)
                ]
                also = f" Also `{', '.join(others)}`." if others else ""
                errors.append(f"- `{name}` {first_sentence(value.__doc__)}{also}")
            elif field_types(value):
                is_written = issubclass(value, written)
                fields = fields_text(value, field_types(written) if is_written else ())
                results.append(f"- `{name}`{'†' * is_written} {fields}")
            else:
                by_users = bool(prefix) or name in ("Checkpointer", "Packed")
                line = name_line(
                    prefix + name, node, made_by_users=by_users, own_methods=not prefix
                )
                names.append(f"- {signature(name, node)}" if name in COMMANDS else line)
    for path in INTEGRATIONS:
        module, _, name = f"tensorkeep.{path}".rpartition(".")
        if importlib.util.find_spec(module):
            names.append(name_line(path, definition(module, name), own_methods=False))
    return names, [*results, "", f"† also has {fields_text(written)}."], errors


def text():
    names, results, errors = public_names()
    sections = {
        "Commands": commands(),
        "Python": ["A function without a description does what its command does.", "", *names],
        "Results": ["A report's fields are also its command's JSON.", "", *results],
        "Errors": ["Each error has `file`, `paths`, `cause` and `advice`.", "", *errors],
    }
    return INTRODUCTION + "".join(
        f"\n## {title}\n\n" + "\n".join(lines) + "\n" for title, lines in sections.items()
    )


if __name__ == "__main__":
    PAGE.write_text(text(), "utf-8")
