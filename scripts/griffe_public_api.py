"""Griffe extension that limits the API reference to the names that the public modules re-export."""

import ast
import logging
from typing import Any

import griffe

PUBLIC_MODULES = ("lesionkit", "lesionkit.nn", "lesionkit.ops")


class RaisingHandler(logging.Handler):
    """Fail the build on a docstring warning, such as an unknown name under `Args:`. `--strict` ignores those."""

    def emit(self, record: logging.LogRecord) -> None:
        raise ValueError(record.getMessage())


class PublicApiExtension(griffe.Extension):
    """A name is public if it is in `__all__` or is imported as `name as name`, also under `TYPE_CHECKING`."""

    def __init__(self) -> None:
        logging.getLogger("mkdocs.plugins.griffe").addHandler(RaisingHandler(logging.WARNING))
        self.public_aliases: list[tuple[griffe.Module, griffe.Alias]] = []

    def on_module_members(self, *, node: ast.AST | griffe.ObjectNode, mod: griffe.Module, **kwargs: Any) -> None:
        """Record the public aliases of `mod` before a submodule of the same name (`involution`) replaces one."""
        if mod.path in PUBLIC_MODULES and isinstance(node, ast.AST):
            names = {item.name for item in ast.walk(node) if isinstance(item, ast.alias) and item.asname == item.name}
            names.update(map(str, mod.exports or ()))
            for member in mod.members.values():
                member.public = member.name in names and member.path not in PUBLIC_MODULES
                if member.public and isinstance(member, griffe.Alias):
                    self.public_aliases.append((mod, member))

    def on_class_members(self, *, cls: griffe.Class, **kwargs: Any) -> None:
        """Remove all members but `__init__` and `forward`. A class lists its public attributes in its docstring."""
        for name in cls.members.keys() - {"__init__", "forward"}:
            cls.del_member(name)

    def on_package(self, *, pkg: griffe.Module, **kwargs: Any) -> None:
        """Restore and export the aliases. All targets are resolved first, because a restored alias hides its module."""
        targets = [alias.final_target for _, alias in self.public_aliases]
        for (module, alias), target in zip(self.public_aliases, targets, strict=True):
            module.members[alias.name] = griffe.Alias(alias.name, target, parent=module)
            module.members[alias.name].public = True
        self.public_aliases.clear()
