"""Reading the columns beside a text in the order that all sites have agreed on."""

from dataclasses import replace

from fedbeat.data.description import Description
from fedbeat.data.options import FederatedData
from fedbeat.data.source import Source


def list_agreed_columns(
    data: FederatedData, source: Source, description: Description
) -> FederatedData:
    """Return the options with the features listed, if this site's file has them in another order.

    These cells become part of the text, so their order decides its tokens and its pairs of words.
    A table of features alone needs none of this, since its columns are laid out by name.
    """
    agreed = [column.name for column in description.beside_text]
    if source.beside_text is None or agreed == [each.name for each in source.beside_text.columns]:
        return data
    text_column = next(name for name in data.layout.names("text") if name in source.roles)
    return replace(data, features=[text_column, *agreed])
