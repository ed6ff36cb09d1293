"""Finding the folder of a benchmark that has one official archive: on disk, in that archive, or by a download."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ffscil.errors import UserError
from ffscil.images.dataset import DataRequest
from ffscil.images.listing import visible

from .archives import is_archive, unpacked
from .download import Archive
from .imagenet_classes import ids_in
from .locating import candidates
from .other_copies import require_no_other_copy


@dataclass(frozen=True)
class BenchmarkSource:
    title: str
    names: tuple[str, ...]  # how the names of its folders begin, in lower case and without punctuation
    forms: str  # the layouts that can be read, for messages
    archive: Archive
    is_copy: Callable[[Path], bool]

    def folder(self, request: DataRequest) -> Path:
        given = request.folder
        if is_archive(given):
            archive = given
        elif given.is_file():
            raise UserError(f"{given} is not an archive. Give --data the whole folder of {self.title}.")
        elif folder := self._unpacked_copy(request):
            return folder
        else:
            archive = self._packed_copy(request) or self._downloaded(request)
        if folder := self._unpacked_copy(DataRequest(unpacked(archive, request.settings.encoding))):
            return folder
        raise UserError(f"{archive} does not hold {self.title} in a form that can be read: {self.forms}.")

    def _unpacked_copy(self, request: DataRequest) -> Path | None:
        for folder in candidates(request, *self.names):
            # The default folder holds many data sets, and is itself none of them.
            if not (request.is_default and folder == request.folder) and self.is_copy(folder):
                return folder
        return None

    def _packed_copy(self, request: DataRequest) -> Path | None:
        """The official archive, or one of that name in another format."""
        stem = Path(self.archive.name).stem
        for folder in candidates(request, *self.names):
            if (folder / self.archive.name).is_file():
                return folder / self.archive.name
            for path in map(Path, visible(folder)):
                if is_archive(path) and path.name.lower().partition(".")[0] == stem:
                    return path
        return None

    def _downloaded(self, request: DataRequest) -> Path:
        require_no_other_copy(request, self.title, self.names, self.forms)
        if not request.is_default and ids_in(request.folder):
            raise UserError(
                f"{request.folder} has class folders, but is not {self.title} in a form that can be read: "
                f"{self.forms}. Give --data one of those, or an empty folder to download it into."
            )
        return self.archive.download(request.folder)
