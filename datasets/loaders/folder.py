"""A user's own images: a folder with class folders or label files, an archive of one, or a CSV manifest."""

from ffscil.images.dataset import DataRequest, Dataset

from .shared.assembly import dataset_from_files
from .shared.index_lists import refuse_index_lists
from .shared.layouts import read_own_data


def load(request: DataRequest) -> Dataset:
    refuse_index_lists(request)
    source, settings = request.folder, request.settings
    if not source.exists():
        raise request.not_there(
            f"The data {source} does not exist. Give --data your folder of images, or its manifest."
        )
    files, skipped = read_own_data(source, settings.encoding)
    return dataset_from_files(files, settings.image_side, settings, skipped, is_users_data=True)
