"""Matching by name: left keypoints to right ones, and a data set's keypoints and classes to a model's.

Two skeletons match by their names or, if one has none, by their keypoint count and flip pairs.
"""

import itertools
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from posenet.structures.presets import PRESETS

if TYPE_CHECKING:
    from posenet.structures.skeleton import Skeleton

SIDE_LETTERS = {"left": "l", "right": "r", "l": "l", "r": "r"}
PLACEHOLDER_KEYPOINT = re.compile(r"(keypoint|kpt?|(new)?point|joint)?\d+\.")
PLACEHOLDER_CLASS = re.compile(r"(class_?)?\d+")
PERSON = re.compile(r"persons?|people|humans?|pedestrians?")
# Words other than left and right that may distinguish a flip pair: a number, a letter, a word of another language.
OTHER_SIDE_WORD = re.compile(r"\d+|.|(link|recht|gauche|droit|izq|der|sinistr|destr|esq|dir).*|.*[^\x00-\x7f].*")


@lru_cache(maxsize=4096)
def normalize_keypoint_name(name: str) -> tuple[str, str]:
    """Return the side letters and the stem of `name`. left_eye, LEye, eye.L and lefteye all give ("l", "eye")."""
    words = _split_words(name)
    stem = "".join(f"{word}." if word.isdigit() else word for word in words if word not in SIDE_LETTERS)
    return "".join(SIDE_LETTERS.get(word, "") for word in words), stem


def normalize_class_name(name: str) -> str:
    return "person" if PERSON.fullmatch(name.casefold()) else name.casefold()


def get_keypoint_side(name: str) -> str | None:
    """Return "l" or "r", or None if `name` has no side."""
    return normalize_keypoint_name(name)[0][:1] or None


def make_placeholder_names(count: int) -> tuple[str, ...]:
    return tuple(f"keypoint{index}" for index in range(count))


def are_placeholders(names: Sequence[str]) -> bool:
    """Return whether all `names` are only numbers, such as 7 or kp7."""
    return all(PLACEHOLDER_KEYPOINT.fullmatch(normalize_keypoint_name(name)[1]) for name in names)


def make_names_unique(names: Sequence[str]) -> tuple[str, ...]:
    """Number each repeated name, as in ear, ear_2. Outputs are keyed by name, and would lose a keypoint."""
    if are_placeholders(names):
        return make_placeholder_names(len(names))
    unique_names: dict[str, None] = {}
    for name in names:
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        alternatives = (other for other in numbered if other not in names and other not in unique_names)
        unique_names[next(alternatives) if name in unique_names else name] = None
    return tuple(unique_names)


def infer_flip_indices(names: Sequence[str]) -> tuple[int, ...] | None:
    """Return each keypoint's index after a flip, or None if there is no pair or a name with a side is unpaired."""
    pairs = _find_flip_pairs(names)
    if not pairs or find_unpaired_names(names):
        return None
    return tuple(pairs.get(index, index) for index in range(len(names)))


def find_unpaired_names(names: Sequence[str]) -> list[str]:
    """Return the names that have a side and are in no flip pair."""
    pairs = _find_flip_pairs(names)
    return [name for index, name in enumerate(names) if get_keypoint_side(name) and index not in pairs]


def describe_flip_error(names: Sequence[str], flip: Sequence[int]) -> str:
    """Return a clause that describes the first conflict between `flip` and `names`, or an empty string."""
    if are_placeholders(names):
        return ""
    pairs = _find_flip_pairs(names)
    for index, flip_index in enumerate(flip):
        name, other = names[index], names[flip_index]
        if pairs.get(index) == flip_index:
            continue
        if index == flip_index and (get_keypoint_side(name) or index in pairs):
            return f"flips {name}, which has a side, onto itself"
        if index in pairs:
            return f"pairs {name} with {other} instead of {names[pairs[index]]}"
        sides = {get_keypoint_side(name), get_keypoint_side(other)}
        differing_words = set(_split_words(name)) ^ set(_split_words(other))
        if sides != {"l", "r"} and not (sides == {None} and all(map(OTHER_SIDE_WORD.fullmatch, differing_words))):
            return f"pairs {name} with {other}, which are not a left-right pair"
    return ""


def match_keypoint_names(names: Sequence[str], others: Sequence[str]) -> dict[int, int]:
    """Map indices of `names` to indices of `others`, for the normalised names that occur once in each."""
    keys, other_keys = [*map(normalize_keypoint_name, names)], [*map(normalize_keypoint_name, others)]
    if keys == other_keys:
        return {index: index for index in range(len(keys))}
    return {i: other_keys.index(key) for i, key in enumerate(keys) if keys.count(key) == other_keys.count(key) == 1}


def match_keypoints(data: Skeleton, model: Skeleton) -> dict[int, int]:
    """Map the data's keypoint indices to the model's, for the keypoints that are known to be the same.

    A model with neither names nor flip pairs, like most third-party files, matches by its keypoint count.
    """
    by_name = match_keypoint_names(data.names, model.names)
    if data.is_named and model.is_named:
        return by_name
    if len(data.names) != len(model.names):
        return {}
    # Placeholders count as names only if both skeletons have the same set of them.
    matches = by_name if len(by_name) == len(data.names) else {index: index for index in range(len(data.names))}
    if model.flip is None:
        return {} if model.is_named else matches
    return matches if data.flip == model.reorder_keypoints(list(matches.values())).flip else {}


def match_keypoints_for_evaluation(data: Skeleton, model: Skeleton) -> list[int] | None:
    """Return the model's index of each of the data's keypoints, or None if any is unmatched.

    Unlike training, evaluation accepts an equal count that nothing contradicts, since the predictions then test it.
    """
    matches = match_keypoints(data, model)
    if len(matches) == len(data.names):
        return list(matches.values())
    return list(range(len(data.names))) if _is_match_undetermined(data, model) else None


def is_same_layout(data: Skeleton, model: Skeleton) -> bool:
    """Return whether the two skeletons can have the same keypoints in the same order."""
    return data.names == model.names or match_keypoints_for_evaluation(data, model) == list(range(len(model.names)))


def describe_keypoint_mismatch(data: Skeleton, model: Skeleton) -> str:
    """Return a message that explains the mismatch and names the option that resolves it, or an empty string."""
    count, matches = len(data.names), match_keypoints(data, model)
    if len(matches) == count:
        is_by_count = not model.is_named and model.flip is None and (data.is_named or bool(data.flip))
        return f"The model's {count} keypoints have no names, so they are assumed to be the data's." * is_by_count
    are_named = data.is_named and model.is_named
    data_only = join_truncated([name for index, name in enumerate(data.names) if index not in matches])
    if count != len(model.names):
        missing = f" The model lacks {data_only}." if are_named else ""
        return f"The model has {len(model.names)} keypoints and the data {count}.{missing}"
    if are_named:
        model_only = join_truncated([name for index, name in enumerate(model.names) if index not in matches.values()])
        reason = f"The data has the keypoints {data_only}, where the model has {model_only}"
    elif _is_match_undetermined(data, model):
        reason = f"The data's {count} keypoints cannot be matched to the model's by names or flip pairs"
    else:
        reason = f"The data's flip pairs (flip_idx), {join_truncated(data.flip or ())}, contradict the model's"
    return f"{reason}. If they are the model's keypoints in the same order, set {_format_skeleton_override(model)}."


def match_class_names(data: Sequence[str], model: Sequence[str]) -> dict[int, int]:
    """Map the data's class indices to the model's. A single class and numbered classes are matched by index."""
    is_numbered = any(all(map(PLACEHOLDER_CLASS.fullmatch, names)) for names in (data, model))
    if len(data) == len(model) and sorted(data) != sorted(model) and (len(data) == 1 or is_numbered):
        return {index: index for index in range(len(data))}
    if all(len(set(map(normalize_class_name, names))) == len(names) for names in (data, model)):
        data, model = [*map(normalize_class_name, data)], [*map(normalize_class_name, model)]
    return {index: model.index(name) for index, name in enumerate(data) if name in model}


def join_truncated(items: Sequence[object], limit: int = 4, separator: str = ", ") -> str:
    return separator.join(map(str, [*items[:limit], *["..."] * (len(items) > limit)]))


def _split_words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower()
    return re.findall(r"\d+|[^\W\d_]+", re.sub("left|right", r" \g<0> ", spaced))


def _find_flip_pairs(names: Sequence[str]) -> dict[int, int]:
    """Map the index of each left or right keypoint to the index of the opposite one."""
    keys = [normalize_keypoint_name(name) for name in names]
    indices = {key: index for index, key in enumerate(keys)}
    if len(indices) < len(keys):
        return {}
    pairs, swap = {}, str.maketrans("lr", "rl")
    for index, (sides, stem) in enumerate(keys):
        # A side may also be a letter within a word, as in lwrist or paw_FL.
        by_letter = [("", stem[:i] + stem[i].translate(swap) + stem[i + 1 :]) for i in range(len(stem))]
        flipped_keys = [(sides.translate(swap), stem)] if sides else by_letter
        if len(candidates := {indices.get(key, index) for key in flipped_keys} - {index}) == 1:
            pairs[index] = candidates.pop()
    pairs = {index: other for index, other in pairs.items() if pairs.get(other) == index}
    # A single pair that differs by a letter may be a coincidence, as in leg and reg.
    return pairs if len(pairs) > 2 or any(keys[index][0] for index in pairs) else {}


def _is_match_undetermined(data: Skeleton, model: Skeleton) -> bool:
    are_comparable = (data.is_named and model.is_named) or (data.flip and model.flip)
    return len(data.names) == len(model.names) and not are_comparable


def _format_skeleton_override(model: Skeleton) -> str:
    if not model.is_named:
        return f"data.flip=[{join_truncated(model.flip or (), 40, ',')}]"
    if model.preset and model.names == PRESETS[model.preset].names:
        return f"data.skeleton={model.preset}"
    return f"data.skeleton=[{join_truncated(model.names, 20, ',')}]"
