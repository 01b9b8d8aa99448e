"""Hatch metadata hook that derives the lite distribution's metadata from the full distribution's."""

from pathlib import Path
from typing import Any

from hatchling.metadata.core import ProjectMetadata
from hatchling.metadata.plugin.interface import MetadataHookInterface
from hatchling.plugin.manager import PluginManager
from packaging.requirements import Requirement


class LiteMetadataHook(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        full_metadata = ProjectMetadata(str(Path(self.root).parent), PluginManager())
        project = full_metadata.config["project"] | {"version": f"{full_metadata.version}+lite"}
        metadata.update({field: project[field] for field in metadata["dynamic"]})
        metadata["optional-dependencies"] = {
            extra: project["optional-dependencies"][extra] for extra in self.config["extras"]
        }
        # Environment markers are dropped: this distribution runs no model without onnxruntime, so where that has no
        # build, the installation must fail.
        metadata["dependencies"] = [
            f"{requirement.name}{requirement.specifier}"
            for requirement in map(Requirement, project["dependencies"])
            if requirement.name not in self.config["excluded-dependencies"]
        ]
