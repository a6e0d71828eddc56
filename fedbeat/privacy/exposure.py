"""Who can learn what about a site's data, in plain words, for its record and its report."""

from fedbeat.privacy.options import TWO_SITES, Privacy

SMALL_COUNTS = (
    "A category or word that fewer than ten rows or groups hold, over all sites, is not named. But "
    "a guessed name can be tested, and a rare number shows to within 3% or better."
)


def who_learns_what(privacy: Privacy | None, sites: int | None) -> list[str]:
    """Return one paragraph for each party and layer. `sites` is None if that is not known yet."""
    privacy = privacy or Privacy()
    everyone = f"all {sites} sites" if sites else "all sites"
    if privacy.secure:
        coordinator = (
            f"The coordinator learns the model and totals over {everyone}, but no single site's "
            "part, since sums are secure. It also learns each site's name, and the names and types "
            "of the columns. That holds if it follows the protocol"
        )
        helpers = privacy.colluding if sites is None else min(privacy.colluding, sites - 2)
        coordinator += f", even with the help of {helpers} of the sites." if helpers else "."
        coordinator += " What only one site has shows in a total, but not whose it is."
    elif privacy.epsilon:
        coordinator = (
            "The coordinator reads each site's replies one by one, with their noise, since sums "
            "are not secure. It also learns the names and types of the columns."
        )
    else:
        coordinator = (
            "The coordinator reads each site's replies one by one, since sums are not secure: its "
            "number of rows, its counts of labels and values, and its weights or gradients."
        )
    others = "Every site learns the model, the other sites' names, and totals over all sites."
    if not (privacy.secure or privacy.epsilon):
        others += " It also learns each site's number of rows."
    paragraphs = [coordinator, others] if sites != 1 else [coordinator]
    if sites == 2 or sites is None:
        paragraphs.append(TWO_SITES)
    if privacy.epsilon:
        paragraphs.append(
            "Nobody learns much about any one row or group: all that is computed from rows has "
            f"noise, for differential privacy with ε = {privacy.epsilon:g} and "
            f"δ = {privacy.delta:g}."
        )
    else:
        paragraphs.append(
            "Totals and the model can still reveal single rows, since there is no differential "
            f"privacy. {SMALL_COUNTS}"
        )
    return paragraphs
