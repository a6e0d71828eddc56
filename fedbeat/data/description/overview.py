"""What was understood of the data, in a few lines."""

from fedbeat.data.description.agreed import Description
from fedbeat.data.population import Population
from fedbeat.data.source import listed


def overview(population: Population, description: Description) -> str:
    sizes = {name: len(own.train) + len(own.holdout) for name, own in population.clients.items()}
    labels = [
        part.labels for own in population.clients.values() for part in (own.train, own.holdout)
    ]
    counts = sum(each.bincount(minlength=description.num_classes) for each in labels)
    classes = dict(zip(description.classes, counts.tolist(), strict=True))  # type: ignore[union-attr]
    source, held_out = population.source, sum(len(each) for each in labels[1::2])
    skipped = int((source.y < 0).sum())
    lines = {
        "Rows": f"{len(source):,} in {source.name}; {skipped:,} skipped, "
        f"{sum(sizes.values()) - held_out:,} to train on, {held_out:,} held out",
        "Input": _input(description),
        "Clients": _counted(sizes),
        "Classes": _counted(classes),
        "Test": f"{len(population.test):,} samples"
        if population.test
        else "none, so the figure is agreement with held-out labels, which may be wrong",
    }
    if population.public:
        lines["Public"] = f"{len(population.public):,} samples"
    return "\n".join(f"{title:<8} {text}" for title, text in lines.items())


def _counted(counts: dict[str, int]) -> str:
    return f"{len(counts):,}: " + listed((f"{n} ({c:,})" for n, c in counts.items()), len(counts))


def _input(description: Description) -> str:
    encoder = description.encoder
    if description.columns:
        groups = {
            "numbers": [each.name for each in description.columns if each.categories is None],
            "categories": [
                each.name for each in description.columns if each.categories is not None
            ],
        }
        return "; ".join(f"{kind}: {listed(own, len(own))}" for kind, own in groups.items() if own)
    shape = encoder.shape if encoder else description.shape
    if len(shape) == 3:
        kind = f"images of {shape[2]}×{shape[1]} pixels, {'grey' if shape[0] == 1 else 'colour'}"
    else:
        kind = f"vectors of {shape[0]:,} numbers" if shape else "texts"
    if encoder is None:
        return kind
    return f"{kind}, through {encoder.name} ({'frozen' if encoder.digest else 'fine-tuned'})"
