"""Tiny encoders, saved in `model` as the hubs would serve them. Each returns data that suits it."""

import json
from pathlib import Path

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
