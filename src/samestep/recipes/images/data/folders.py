"""Image folders: their classes and splits follow from names alone.

The splits may lie at any depth, and have longer names such as `seg_train`. A `test` without classes
gives way to a validation folder. A class's subfolders belong to it. Names are sorted character by
character, so `10.png` comes before `2.png`. Hidden files and the systems' own are ignored, and any
other file in a class that isn't an image is skipped with a notice.
"""

import posixpath
import re
import unicodedata
from collections.abc import Iterator

import numpy as np

from .decode import decoded
from .files import Files
from .imageset import Contents, DataError
from .progress import notice

_EXTENSIONS = (
    *(".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm"),
    *(".png", ".ppm", ".tif", ".tiff", ".webp"),
)
TRAIN_SPLITS = ("train", "training")
TEST_SPLITS = ("test", "testing", "val", "valid", "validation")
_HOLD_OUT_EVERY = 5
_FIX = "Arrange the images as train/CLASS/ and test/CLASS/."

_ByClass = dict[str, list[str]]


def read_folders(files: Files) -> Contents | None:
    """The set of image folders among `files`, or None if there is no sign of one."""
    train_folder, test_folder = _split_folders(files)
    if train_folder is None and not any(map(_is_image, files.names)):
        return None
    train = _by_class(files, train_folder or "", may_nest=train_folder is not None)
    if len(train) < 2:
        raise DataError(
            f"{files.where(train_folder or '')} has fewer than two class folders. {_FIX}"
        )
    if test_folder is None:
        train, test = _hold_out(files, train)
    else:
        test = _by_class(files, test_folder, may_nest=True)
        _check_test_classes(files.where(test_folder), train, test)
    keys = sorted(train)
    names = [name for split in (train, test) for key in keys for name in split.get(key, ())]
    train_labels, test_labels = (
        np.repeat(range(len(keys)), [len(split.get(key, ())) for key in keys])
        for split in (train, test)
    )

    def encoded(which: slice) -> Iterator[tuple[str, bytes]]:
        return ((files.where(name), files.read(name)) for name in names[which])

    # A name that isn't valid UTF-8 could not be printed.
    classes = tuple(key.encode(errors="replace").decode() for key in keys)
    return decoded(classes, train_labels, test_labels, encoded)


def _is_image(name: str) -> bool:
    return name.lower().endswith(_EXTENSIONS)


def _canonical(name: str) -> str:
    """macOS stores an accent apart from its letter, which would change names and their order."""
    return unicodedata.normalize("NFC", name)


def _split_folders(files: Files) -> tuple[str | None, str | None]:
    """The shallowest training folder and the test folder beside it, each with a final slash."""
    trains = [e for e in files.folders if posixpath.basename(e).lower() in TRAIN_SPLITS] or [
        # Unless it holds images itself, and so is the class of bullet trains.
        each
        for each in files.folders
        if _words(each).intersection(TRAIN_SPLITS) and not _loose_images(files, f"{each}/")
    ]
    if not trains:
        return None, None
    depth = min(folder.count("/") for folder in trains)
    train, *others = (folder for folder in trains if folder.count("/") == depth)
    if others:
        raise files.several_sets([train, *others])
    parent = posixpath.dirname(train)
    beside = [each for each in _children(files, parent) if each != train]
    tests = [e for name in TEST_SPLITS for e in beside if posixpath.basename(e).lower() == name]
    if posixpath.basename(train).lower() not in TRAIN_SPLITS:
        tests += [each for name in TEST_SPLITS for each in beside if name in _words(each)]
    labelled = [each for each in tests if _has_classes(files, each)]
    if labelled and labelled[0] != tests[0]:
        notice(f"{files.where(tests[0])} has no classes: testing on {files.where(labelled[0])}.")
    test = next((f"{each}/" for each in labelled or tests), None)
    if test is None and beside and _loose_images(files, f"{train}/"):
        return None, None  # It is the class of trains, among other classes.
    return f"{train}/", test


def _words(folder: str) -> set[str]:
    """Those of its own name, as in seg_train, training_set or TestSet."""
    return set(map(str.lower, re.findall("[A-Z]?[a-z]+|[A-Z]+", posixpath.basename(folder))))


def _has_classes(files: Files, folder: str) -> bool:
    """Images that lie loose, or all in images/, have no labels."""
    inside = (name for name in files.names if name.startswith(f"{folder}/") and _is_image(name))
    homes = set(map(posixpath.dirname, inside))
    return folder not in homes and any(posixpath.basename(e) != "images" for e in homes)


def _children(files: Files, folder: str) -> list[str]:
    return [child for child in files.folders if posixpath.dirname(child) == folder.rstrip("/")]


def _loose_images(files: Files, prefix: str) -> list[str]:
    """The images that lie in a folder itself, not in the folders below it."""
    return [
        name
        for name in files.names
        if name.startswith(prefix) and "/" not in name[len(prefix) :] and _is_image(name)
    ]


def _by_class(files: Files, prefix: str, may_nest: bool) -> _ByClass:
    """Each class's sorted images. With `may_nest`, a class takes in its subfolders."""
    while True:
        if loose := _loose_images(files, prefix):
            raise DataError(f"{files.where(loose[0])} is in no class folder. {_FIX}")
        folders = _children(files, prefix)
        # Unpacking tools wrap a folder in another: step through those.
        if len(folders) != 1 or not _children(files, folders[0]):
            break
        if _loose_images(files, f"{folders[0]}/") and may_nest:
            break
        prefix = f"{folders[0]}/"

    images: _ByClass = {folder[len(prefix) :]: [] for folder in folders}
    skipped = []
    for name in files.names:
        key, slash, rest = name[len(prefix) :].partition("/")
        if not name.startswith(prefix) or not slash:
            continue
        if not _is_image(name):
            skipped.append(name)
        elif "/" in rest and not may_nest:
            # Splits with unknown names would otherwise be taken for classes.
            raise DataError(
                f"{files.where(name)} lies too deep for a set with no train folder. {_FIX}"
            )
        else:
            images[key].append(name)
    for key, names in images.items():
        if not names:
            raise DataError(
                f"{files.where(prefix + key)} is an empty class: it has no "
                f"{', '.join(_EXTENSIONS)} file. Add images, or remove the folder."
            )
    if skipped:
        notice(f"Skipping {len(skipped):,} non-image file(s), such as {files.where(skipped[0])}.")
    by_class: _ByClass = {}
    for key, names in images.items():
        by_class.setdefault(_canonical(key), []).extend(sorted(names, key=_canonical))
    return by_class


def _hold_out(files: Files, images: _ByClass) -> tuple[_ByClass, _ByClass]:
    step = _HOLD_OUT_EVERY
    test = {key: names[step - 1 :: step] for key, names in images.items()}
    if not any(test.values()):
        raise DataError(
            f"{files.path} has no test folder, and no class has the {step} images "
            f"that it takes to hold one out. {_FIX}"
        )
    notice(f"{files.path} has no test folder: holding out every {step}th image of each class.")
    train = {
        key: [name for number, name in enumerate(names, 1) if number % step]
        for key, names in images.items()
    }
    return train, test


def _check_test_classes(where: str, train: _ByClass, test: _ByClass) -> None:
    if not test:
        raise DataError(f"{where} has no class folders. Add them, or remove the folder.")
    if unknown := sorted(test.keys() - train.keys()):
        raise DataError(
            f"{where}/{unknown[0]} is a class that the train folder lacks. "
            "Give it the same name in both, or remove it."
        )
    if untested := sorted(train.keys() - test.keys()):
        notice(f"{where} has no images of: {', '.join(untested)}.")
