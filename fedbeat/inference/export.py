"""Exporting a run's model to ONNX, with a JSON file that describes its input."""

import logging
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from fedbeat.data.inputs.batches import PADDING
from fedbeat.data.inputs.text import FIRST_WORD, LINK, UNKNOWN, Tokenizer, text_patterns
from fedbeat.data.schema import Schema
from fedbeat.data.study.mapping import Mappings
from fedbeat.errors import UserError, require
from fedbeat.extras import install_command
from fedbeat.files import atomic_write, write_json, write_text
from fedbeat.inference.export_columns import RawColumns
from fedbeat.inference.export_trees import fill_tree_operators, with_tree_operators
from fedbeat.inference.output_paths import require_safe_output
from fedbeat.inference.serving import announce_model, load_serving_network, load_serving_target
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.overwriting import Outputs
from fedbeat.runs.run import FORMAT_VERSION, Run
from fedbeat.seeding import generator
from fedbeat.settings import plain
from fedbeat.targets.kinds import target_to_plain
from fedbeat.targets.target import Target

if TYPE_CHECKING:
    import onnx

log = logging.getLogger(__name__)

# The first version of ONNX's operators that can join strings and match patterns.
OPSET = 20
# The (batch size, text length) of each batch on which ONNX Runtime must agree with PyTorch.
CHECKED_BATCHES = ((1, 1), (2, 9), (7, 4))
TOLERANCE = 1e-3
EXAMPLE_TEXTS = ("Fine.", "It isn’t what I'd hoped for, @shop &amp; co: see www.example.org")
NGRAM_STEPS = (
    " These count as words too: each two neighbouring words, joined by a space; and `#` followed "
    "by each run of 4 characters of `<word>`, or of 1 and of 2 if the word has a character from "
    "U+2E80 on. A word with `=` has no such runs. Give each id once, in any order."
)


class EndToEnd(nn.Module):
    """The exported module. It maps unscaled inputs to predictions, through any frozen encoder.

    It gives a tensor for each of the target's `prediction_names`: probabilities are [N, C], and
    any other prediction is [N].
    """

    def __init__(self, network: nn.Module, schema: Schema, target: Target) -> None:
        super().__init__()
        self.network, self.schema, self.target = network, schema, target
        encoder = schema.encoder
        self.encoder = encoder.module.cpu() if encoder and encoder.digest else None

    def forward(self, raw: Tensor) -> tuple[Tensor, ...]:
        if self.encoder is not None and self.schema.encoder is not None:
            raw = self.encoder(self.schema.encoder.prepare(raw))
        predicted = self.target.predict(self.network(self.schema.prepare(raw)))
        is_one_array = self.target.prediction_names == ("probabilities",)
        return (predicted,) if is_one_array else predicted.unbind(1)


def export(
    run: Run | str | Path,
    output: str | Path,
    client: str | None = None,
    overwrite: bool = False,
    inputs: Literal["tensor", "columns"] = "tensor",
) -> Path:
    """Write the model and, under the same name with `.json`, its outputs and preprocessing.

    Nothing is written unless ONNX Runtime agrees with PyTorch at several batch sizes.

    Args:
        run: A run or its folder.
        output: The `.onnx` file.
        client: Whose model: the one that `adapt` has kept for this client, or its own weights.
            A number's interval is also that client's.
        overwrite: Also replace files that are not an earlier export's, or that have been edited.
        inputs: With `columns`, a table's model takes each raw column under its name. With
            `tensor`, it takes one array that is prepared as the `.json` file says.
    """
    output = Path(output)
    model = TrainedModel.of(run)
    require(output.suffix.lower() == ".onnx", f"The output must end in .onnx, unlike {output}.")
    metadata_file = output.with_suffix(".json")
    tokenizer_file = output.with_suffix(".tokenizer.json")
    schema = model.description.schema
    require(inputs in ("tensor", "columns"), f"inputs is `tensor` or `columns`, not {inputs!r}.")
    require(
        inputs == "tensor" or schema.columns,
        f"--inputs columns is for tables of numbers and categories, and {model.run.path} was "
        f"trained on {schema.kind}s. Leave it out.",
    )
    tokenizer = schema.tokenizer
    tokenizer_json = tokenizer.of_model.as_json() if tokenizer and tokenizer.pretrained else None
    paths = [output, metadata_file, *([tokenizer_file] if tokenizer_json else [])]
    for path in paths:
        require_safe_output(path, model.run)
    outputs = Outputs("export", overwrite)
    outputs.require_replaceable(*paths)

    network = load_serving_network(model, client)
    target = load_serving_target(model, client)
    if client is None and (site := model.run.data.get("site")):
        target = model.target_for(site)
    module = EndToEnd(network, schema, target).eval()
    announce_model(model, client)
    columns = RawColumns.of(schema, client) if inputs == "columns" else None
    onnx_model = _convert_to_onnx(module, fuses_trees=bool(columns))
    if columns:
        columns.prepend_to(onnx_model)
    onnx_bytes = onnx_model.SerializeToString()
    _require_same_outputs(module, onnx_bytes, columns)
    metadata = _describe_model(module, columns)
    if columns:
        for name, advice in columns.not_raw.items():
            log.warning("The export cannot take the column '%s' raw. %s", name, advice)
    elif schema.rules.mappings != Mappings():
        log.warning(
            "The export applies no --data.mapping. Give it the study's columns, units and codes."
        )
    if tokenizer is not None:
        metadata["examples"] = [_text_example(module, tokenizer, text) for text in EXAMPLE_TEXTS]
    with outputs.replacing(*paths):
        if tokenizer_json:
            write_text(tokenizer_file, tokenizer_json)
            metadata["preprocessing"]["tokenizer_file"] = tokenizer_file.name
        with atomic_write(output) as file:
            file.write(onnx_bytes)
        write_json(metadata_file, metadata)
    return output


def _convert_to_onnx(module: EndToEnd, fuses_trees: bool) -> "onnx.ModelProto":
    try:
        import onnxruntime  # noqa: F401
        import onnxscript  # noqa: F401
        from onnx_ir.passes.common import ClearMetadataAndDocStringPass
    except ModuleNotFoundError as error:
        raise UserError(f"Exporting needs {error.name}: {install_command('onnx')}") from error
    example = _random_batch(module.schema, size=3, length=5)
    is_text = module.schema.tokenizer is not None
    module(example)  # Anything that is made at first use must exist before tracing.
    traced, forests = with_tree_operators(module) if fuses_trees else (module, [])
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                traced,
                (example,),
                opset_version=OPSET,
                input_names=["input"],
                output_names=list(module.target.prediction_names),
                dynamic_shapes=[{0: "batch", 1: "length"} if is_text else {0: "batch"}],
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"{type(module.network).__name__} cannot be exported: {cause}") from error
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # Each node has a stack trace, with paths.
    onnx_model = program.model_proto
    fill_tree_operators(onnx_model, forests)
    return onnx_model


@torch.no_grad()
def _require_same_outputs(module: EndToEnd, onnx_bytes: bytes, columns: RawColumns | None) -> None:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    for size, length in CHECKED_BATCHES:
        feed: Mapping[str, np.ndarray]
        if columns:
            feed, example = columns.random_batch(size)
        else:
            example = _random_batch(module.schema, size, length)
            feed = {"input": example.numpy()}
        try:
            session = onnxruntime.InferenceSession(onnx_bytes, providers=["CPUExecutionProvider"])
            onnx_outputs = session.run(None, feed)
        except Exception as error:  # ONNX Runtime's errors have no common base class.
            raise UserError(f"ONNX Runtime fails on a batch of {size}: {error}") from error
        expected = torch.stack(module(example))
        exported = torch.stack(list(map(torch.from_numpy, onnx_outputs)))
        # A number has the user's units, and its interval is infinite until it is calibrated.
        max_difference = float((expected - exported).abs().where(expected != exported, 0).max())
        scale = max(1, float(expected.nan_to_num(0, 0, 0).abs().max()))
        require(
            max_difference < TOLERANCE * scale,
            f"On a batch of {size}, ONNX Runtime is off by {max_difference:.2g}.",
        )


def _random_batch(schema: Schema, size: int, length: int) -> Tensor:
    """Return a batch of random inputs, with padding or missing values if the data allows them."""
    random = generator("export", size)
    if schema.tokenizer is not None:
        tokens = torch.randint(1, schema.tokenizer.size, (size, length), generator=random)
        tokens[1:, 2:] = PADDING
        return tokens
    channels, *sides = schema.raw_shape
    if schema.has_bytes:
        return torch.randint(256, (size, *sides, channels), generator=random, dtype=torch.uint8)
    values = torch.randn(size, *sides, channels, generator=random)
    values = values * torch.tensor(schema.deviation) + torch.tensor(schema.mean)
    if schema.columns:
        values[1:, 0] = torch.nan
    return values


@torch.no_grad()
def _text_example(module: EndToEnd, tokenizer: Tokenizer, text: str) -> dict[str, Any]:
    """Return a text with its ids and predictions, for users to check their preprocessing."""
    ids = tokenizer.ids(text)
    outputs = zip(module.target.prediction_names, module(torch.tensor([ids])), strict=True)
    return {"text": text, "input": ids, **{name: output[0].tolist() for name, output in outputs}}


def _describe_model(module: EndToEnd, columns: RawColumns | None) -> dict[str, Any]:
    schema = module.schema
    header = {"format_version": FORMAT_VERSION, "classes": list(schema.classes)}
    if columns:
        return header | columns.describe() | _describe_outputs(module)
    example = _random_batch(schema, size=1, length=1)
    shape = ["batch", *(["length"] if schema.tokenizer else example.shape[1:])]
    return {
        **header,
        "input": {"name": "input", "dtype": str(example.numpy().dtype), "shape": shape},
        **_describe_outputs(module),
        "preprocessing": _describe_preprocessing(schema, is_image=example.ndim == 4)
        | _describe_side_columns(schema),
    }


def _describe_outputs(module: EndToEnd) -> dict[str, Any]:
    """Describe the outputs, with what a target adds to them, such as thresholds or a baseline."""
    target = module.target
    shape = ["batch", target.width] if module.schema.classes else ["batch"]
    outputs = [{"name": name, "shape": shape} for name in target.prediction_names]
    described = {"output": outputs[0]} if len(outputs) == 1 else {"outputs": outputs}
    return {**described, "target": target_to_plain(target)}


def _describe_side_columns(schema: Schema) -> dict[str, Any]:
    """Describe how a table's other columns are written in front of its text."""
    if not schema.beside_text:
        return {}
    steps = (
        "Before the text, write each of these columns that is not missing as `name: value`, and "
        "end it with U+FDD0, or with `; ` for a pretrained tokenizer. Write numbers as `%g` does, "
        "with a space before a unit, dates as ISO 8601, and yes or no. `fedbeat.Text.words` makes "
        "one word of each, or three of a number or a date."
    )
    return {"beside_text": {"steps": steps, "columns": plain(schema.beside_text)}}


def _describe_preprocessing(schema: Schema, is_image: bool) -> dict[str, Any]:
    if (tokenizer := schema.tokenizer) is None:
        if schema.columns:
            return {
                "steps": "The columns in this order. A number takes one slot: its value minus its "
                "`origin`, unscaled, and NaN if it is missing. An amount is its number, yes is 1 "
                "and no is 0, a date is days since 1970, and a time is hours. A category takes a "
                "slot for each of `categories`: 1 in its own and 0 in the others, or 0 in all if "
                "it is missing or not listed. If the column has a `fallback`, those count as that "
                "category. Where its `detail` is `hashed`, its slot is the "
                "CRC-32 of its name modulo their number. That name is in NFKC, lower case and "
                "UTF-8, with single spaces and no leading zeros, and `yes` or `no` for such words.",
                "columns": plain(schema.columns),
            }
        if is_image and schema.has_bytes:
            return {
                "steps": "Turn the image upright by its EXIF tag, lay it on white, convert it to "
                "RGB or to grey for one channel, and stretch it to the input's height and width "
                "(Pillow, bicubic). Pass 0 to 255, channels last. The model scales them."
            }
        return {"steps": "Pass the values as they were given for training. The model scales them."}
    if tokenizer.pretrained:
        return tokenizer.of_model.describe_steps()
    ids = (
        f"{FIRST_WORD} + the CRC-32 of its UTF-8 bytes modulo {tokenizer.size - FIRST_WORD}"
        if tokenizer.vocabulary is None
        else f"{FIRST_WORD} + its position in `vocabulary`, or {UNKNOWN} if it is not there"
    )
    ngrams = NGRAM_STEPS if tokenizer.ngrams else ""
    patterns = text_patterns(tokenizer.joins_marks)
    composition = "compose the text (NFC), " if tokenizer.joins_marks else ""
    return {
        "steps": "Split the text as `fedbeat.Text(**text).words` does: with the default options, "
        f"unescape HTML, write ’ as ', {composition}replace `links` by ' url ' and `mentions` by "
        "' user ', "
        f"lower the case, and find all `words`. A word's id is {ids}. A text without words is "
        f"[{UNKNOWN}].{ngrams} Pad on the right with 0.",
        "patterns": {
            "links": LINK.pattern,
            "mentions": patterns.mention.pattern,
            "words": patterns.word_or_symbol.pattern,
        },
        "text": plain(replace(tokenizer.text, glove=None)),
        "vocabulary": tokenizer.vocabulary,
    }
