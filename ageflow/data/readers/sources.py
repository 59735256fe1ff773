"""Combining several data sources into one data set."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ageflow.data.faces import FaceCollection
from ageflow.data.readers.labels import match_split
from ageflow.data.readers.paths import normalize_name
from ageflow.errors import AgeflowError


def merge_sources(
    paths: Sequence[Path], sources: Sequence[FaceCollection], weights: Sequence[float]
) -> FaceCollection:
    """Concatenate `sources`, and set each face's `dataset` and `weight`.

    Names and subjects get the source's name as a prefix, so that equal subject ids in two sources
    are two subjects. Sibling sources that are named as splits, such as `a/train` and `a/test`,
    are one data set: they share their subjects, and their names set `Face.split`.

    Args:
        paths: The path of each source.
        sources: The data at each of `paths`.
        weights: The sampling weight of each source.
    """
    _check_landmark_counts(paths, sources)
    locations = [path.resolve() for path in paths]
    if len(set(locations)) < len(locations):
        raise AgeflowError(f"--data names one source twice: {', '.join(map(str, paths))}")
    splits = [match_split(path.stem if path.is_file() else path.name) for path in locations]
    roots = [path.parent if split else path for path, split in zip(locations, splits, strict=True)]
    names = _name_sources(list(dict.fromkeys(roots)))
    merged = FaceCollection([], " and ".join(dict.fromkeys(source.layout for source in sources)))
    datasets_by_subject: dict[str, set[str]] = {}
    for path, root, split, source, weight in zip(
        locations, roots, splits, sources, weights, strict=True
    ):
        dataset = names[root]
        prefix = f"{dataset}/{path.name}" if split and path.is_dir() else dataset
        for field in ("faces", "unannotated", "invalid"):
            for face in getattr(source, field):
                if face.subject:
                    datasets_by_subject.setdefault(normalize_name(face.subject), set()).add(dataset)
                getattr(merged, field).append(
                    replace(
                        face,
                        name=f"{prefix}/{face.name}",
                        subject=face.subject and f"{dataset}/{face.subject}",
                        split=face.split or split,
                        dataset=dataset,
                        weight=float(weight),
                    )
                )
        merged.notes += [note for note in source.notes if note not in merged.notes]
        merged.left_out += source.left_out
        merged.problems += source.problems
        merged.remarks += source.remarks
        merged.lines = merged.lines or source.lines
    if shared_count := sum(len(datasets) > 1 for datasets in datasets_by_subject.values()):
        merged.notes.append(
            f"Subject ids that are in several sources: {shared_count}. They count as different "
            "people; if they are the same people, list them in one manifest."
        )
    return merged


def _name_sources(roots: list[Path]) -> dict[Path, str]:
    """Name each of `roots` by its last component, or by as many as make the name unique."""
    parts = {root: (root.with_suffix("") if root.is_file() else root).parts[1:] for root in roots}
    names: dict[Path, str] = {}
    for depth in range(1, max(map(len, parts.values())) + 1):
        candidates = {root: "/".join(parts[root][-depth:]) for root in roots}
        counts = Counter(map(normalize_name, candidates.values()))
        unique = {r: name for r, name in candidates.items() if counts[normalize_name(name)] == 1}
        names = unique | names
    return {root: names.get(root, root.name) for root in roots}


def _check_landmark_counts(paths: Sequence[Path], sources: Sequence[FaceCollection]) -> None:
    counts = {
        path: Counter(len(face.landmarks) for face in source.faces).most_common(1)[0][0]
        for path, source in zip(paths, sources, strict=True)
        if source.faces
    }
    if len(set(counts.values())) > 1:
        description = ", ".join(f"{path} has {count} points" for path, count in counts.items())
        raise AgeflowError(
            f"the sources use different landmark schemes ({description}): set "
            "data.landmarks=false with --landmarker shipped to predict one scheme for all"
        )
