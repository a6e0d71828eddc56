"""Tiny encoders, saved in `model` as the hubs would serve them. Each returns data that suits it."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.own import WORDS, write_photos, write_reviews

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def bert():
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS["good"], *WORDS["bad"]]
    config = transformers.BertConfig(vocab_size=len(words), intermediate_size=8, **SIZES)
    transformers.BertModel(config).save_pretrained("model")
    tokenizer = transformers.BertTokenizer({w: i for i, w in enumerate(words)})
    tokenizer.backend_tokenizer.enable_padding(length=16)  # As MiniLM's file has it.
    tokenizer.save_pretrained("model")
    write_reviews("data.csv")
    return "data.csv"


def vit():
    import transformers

    config = transformers.ViTConfig(image_size=16, patch_size=8, intermediate_size=8, **SIZES)
    transformers.ViTModel(config).save_pretrained("model")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained("model")
    write_photos("data")
    return "data"


def clip():
    import transformers

    source, sizes = bert(), {"intermediate_size": 8, **SIZES}
    text = {"vocab_size": 11, "bos_token_id": 2, "eos_token_id": 3, **sizes}
    config = transformers.CLIPConfig(text_config=text, vision_config=sizes)
    transformers.CLIPModel(config).save_pretrained("model")
    return source


def masked_autoencoder():
    import transformers

    source = vit()
    config = transformers.ViTMAEConfig(image_size=16, patch_size=4, intermediate_size=8, **SIZES)
    transformers.ViTMAEModel(config).save_pretrained("model")
    return source


def resnet():
    import timm

    Path("model").mkdir()
    save_file(timm.create_model("test_resnet").state_dict(), "model/model.safetensors")
    scaling = {"input_size": [3, 32, 32], "mean": [0.5] * 3, "std": [0.25] * 3, "classifier": "fc"}
    config = {"architecture": "test_resnet", "pretrained_cfg": scaling}
    Path("model/config.json").write_text(json.dumps(config))
    write_photos("data")
    return "data"


def bertweet():
    """As the real one, it has a tokenizer in Python that knows no length, and has no pooler."""
    import transformers

    words = [*WORDS["good"], *WORDS["bad"]]
    Path("vocab.txt").write_text("".join(f"{word} 1\n" for word in words))
    merges = (
        f"{word[:at]} {word[at]}{'</w>' * (at == len(word) - 1)} 1\n"
        for word in words
        for at in range(1, len(word))
    )
    Path("bpe.codes").write_text("".join(merges))
    tokenizer = transformers.BertweetTokenizer("vocab.txt", "bpe.codes")
    tokenizer.save_pretrained("model")
    sizes = {"intermediate_size": 8, "max_position_embeddings": 18, **SIZES}
    config = transformers.RobertaConfig(vocab_size=len(tokenizer), **sizes)
    transformers.RobertaModel(config, add_pooling_layer=False).save_pretrained("model")
    write_reviews("data.csv")
    return "data.csv"


def sentence_model(pooling, layers=(), prompt=None, **transformer):
    """Add the files of sentence-transformers to the model. `layers` are kinds, such as `Dense`."""
    kinds = ["Transformer", "Pooling", *layers]
    folders = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds) if index)]
    files = {
        "modules.json": [
            {"name": str(index), "path": folder, "type": f"sentence_transformers.models.{kind}"}
            for index, (folder, kind) in enumerate(zip(folders, kinds, strict=True))
        ],
        "sentence_bert_config.json": transformer,
        "config_sentence_transformers.json": {
            "prompts": {"query": "unused", "own": prompt or ""},
            "default_prompt_name": prompt and "own",
        },
        "1_Pooling/config.json": {"word_embedding_dimension": 8, **pooling},
    }
    if "Dense" in layers:
        folder = folders[kinds.index("Dense")]
        files[f"{folder}/config.json"] = {"in_features": 8, "out_features": 4, "bias": True} | {
            "activation_function": "torch.nn.modules.activation.Tanh"
        }
        Path("model", folder).mkdir(exist_ok=True)
        weights = {"linear.weight": torch.eye(4, 8) * 2, "linear.bias": torch.ones(4)}
        save_file(weights, f"model/{folder}/model.safetensors")
    for name, content in files.items():
        Path("model", name).parent.mkdir(exist_ok=True)
        Path("model", name).write_text(json.dumps(content))
