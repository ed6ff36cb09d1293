"""ImageNet-R (Hendrycks et al., 2021). It has no official split, so a note under every table says which one it is."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ffscil.errors import UserError
from ffscil.images.dataset import DataRequest, Dataset

from .download import Archive
from .shared.assembly import TEST, VALIDATION, ImageFile, checked_for_completeness, dataset_from_files
from .shared.benchmark_source import BenchmarkSource
from .shared.class_folders import a_few
from .shared.imagenet_classes import distinct_names, ids_in, training_ids_in
from .shared.imagenet_r_lists import BOTH, FILE_NAMES, find_lists, split_by_lists
from .shared.layouts import read_folder
from .shared.locating import is_named_after

IMAGES = 30_000
WORDNET_IDS = """
n01443537 n01484850 n01494475 n01498041 n01514859 n01518878 n01531178 n01534433 n01614925 n01616318 n01630670
n01632777 n01644373 n01677366 n01694178 n01748264 n01770393 n01774750 n01784675 n01806143 n01820546 n01833805
n01843383 n01847000 n01855672 n01860187 n01882714 n01910747 n01944390 n01983481 n01986214 n02007558 n02009912
n02051845 n02056570 n02066245 n02071294 n02077923 n02085620 n02086240 n02088094 n02088238 n02088364 n02088466
n02091032 n02091134 n02092339 n02094433 n02096585 n02097298 n02098286 n02099601 n02099712 n02102318 n02106030
n02106166 n02106550 n02106662 n02108089 n02108915 n02109525 n02110185 n02110341 n02110958 n02112018 n02112137
n02113023 n02113624 n02113799 n02114367 n02117135 n02119022 n02123045 n02128385 n02128757 n02129165 n02129604
n02130308 n02134084 n02138441 n02165456 n02190166 n02206856 n02219486 n02226429 n02233338 n02236044 n02268443
n02279972 n02317335 n02325366 n02346627 n02356798 n02363005 n02364673 n02391049 n02395406 n02398521 n02410509
n02423022 n02437616 n02445715 n02447366 n02480495 n02480855 n02481823 n02483362 n02486410 n02510455 n02526121
n02607072 n02655020 n02672831 n02701002 n02749479 n02769748 n02793495 n02797295 n02802426 n02808440 n02814860
n02823750 n02841315 n02843684 n02883205 n02906734 n02909870 n02939185 n02948072 n02950826 n02951358 n02966193
n02980441 n02992529 n03124170 n03272010 n03345487 n03372029 n03424325 n03452741 n03467068 n03481172 n03494278
n03495258 n03498962 n03594945 n03602883 n03630383 n03649909 n03676483 n03710193 n03773504 n03775071 n03888257
n03930630 n03947888 n04086273 n04118538 n04133789 n04141076 n04146614 n04147183 n04192698 n04254680 n04266014
n04275548 n04310018 n04325704 n04347754 n04389033 n04409515 n04465501 n04487394 n04522168 n04536866 n04552348
n04591713 n07614500 n07693725 n07695742 n07697313 n07697537 n07714571 n07714990 n07718472 n07720875 n07734744
n07742313 n07745940 n07749582 n07753275 n07753592 n07768694 n07873807 n07880968 n07920052 n09472597 n09835506
n10565667 n12267677
""".split()  # noqa: SIM905
ARCHIVE = Archive(
    "imagenet-r.tar", "https://people.eecs.berkeley.edu/~hendrycks/imagenet-r.tar", "a61312130a589d0ca1a8fca1f2bd3337"
)
NAMES = ("imagenetr",)
FORMS = "a folder for each CLASS, or train/CLASS and test/CLASS, where CLASS is a WordNet id such as n01443537"
SEEN_NOTE = "Backbones that were pretrained on ImageNet have seen ImageNet-R's classes."
OWN_SPLIT_NOTE = "ImageNet-R has no official split. This one is ffscil's own: the same in every run, but no paper's."
FOLDERS_NOTE = "ImageNet-R has no official split. This one is that of the copy's own folders or label files."
LISTS_NOTE = "ImageNet-R has no official split. This one, and the order of the classes, follow the given YAML lists."


def _ids_of(folder: Path) -> set[str]:
    return ids_in(folder) | training_ids_in(folder)


def is_imagenet_r(folder: Path) -> bool:
    """Recognise ImageNet-R, for the loaders that look into every folder whose name begins with imagenet."""
    return is_named_after(folder, NAMES) and _ids_of(folder) <= set(WORDNET_IDS)


def _is_copy(folder: Path) -> bool:
    return bool(_ids_of(folder)) and not is_named_after(folder, ("tinyimagenet", "miniimagenet"))


SOURCE = BenchmarkSource("ImageNet-R", NAMES, FORMS, ARCHIVE, _is_copy)


def _require_own_classes(root: Path, classes: Iterable[str]) -> None:
    if others := set(classes) - set(WORDNET_IDS):
        raise UserError(
            f"{root} has classes that ImageNet-R does not have: {a_few(others)}. Give --data the folder of ImageNet-R, "
            "with no other images in it, or use --dataset folder."
        )


def _read_images(root: Path, encoding: str) -> tuple[list[ImageFile], list[str]]:
    """List the images, and what was skipped, apart from the files that belong to a copy."""
    _require_own_classes(root, _ids_of(root))  # said before a whole ImageNet is walked
    files, skipped = read_folder(root, encoding, is_benchmark=True)
    files = [replace(file, label=file.label.lower()) for file in files]
    _require_own_classes(root, {file.label for file in files})
    expected = tuple(str(root / name) for name in ("README.txt", *FILE_NAMES.values()))
    return files, [line for line in skipped if not line.startswith(expected)]


def load(request: DataRequest) -> Dataset:
    root, settings = SOURCE.folder(request), request.settings
    files, skipped = _read_images(root, settings.encoding)
    order: list[str] = []
    missing: list[str] = []
    if lists := find_lists(root, request):
        listed = split_by_lists(files, lists, settings.encoding)
        files, order, missing = listed.files, listed.classes, listed.missing
        skipped += listed.skipped
        note = remark = LISTS_NOTE
    elif any(file.split in (TEST, VALIDATION) for file in files):
        note = remark = FOLDERS_NOTE
    else:
        note = OWN_SPLIT_NOTE
        remark = f"{note} For Fed-Mammoth's, set data.index_lists to the folder of {BOTH}."
    dataset = dataset_from_files(files, settings.image_side, settings, skipped, order)
    dataset = replace(
        dataset,
        class_names=distinct_names(dataset.class_names),
        notes=(*dataset.notes, note, SEEN_NOTE),
        remarks=(*dataset.remarks, remark),
    )
    if len(files) != IMAGES:
        missing.insert(0, f"it has {len(files):,} of {IMAGES:,} images")
    if len(dataset.class_names) != len(WORDNET_IDS):
        missing.insert(0, f"it has {len(dataset.class_names)} of {len(WORDNET_IDS)} classes")
    return checked_for_completeness(dataset, SOURCE.title, missing, request)
