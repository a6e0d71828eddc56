import zipfile

import pytest
import torch

import fedbeat as fb
from fedbeat.data.inputs.text import Tokenizer
from fedbeat.networks.glove import read_glove
from tests.published import write_glove

TEXT_NETWORKS = [
    (fb.TextMLP, {}),
    (fb.TextLSTM, {}),
    (fb.TextLSTM, {"recurrent_dropout": 0.3}),
    (fb.TextLSTM, {"conv_channels": 8}),
    (fb.TextLSTM, {"bidirectional": True}),
    (fb.TextBag, {"pairs": 50}),
]


@pytest.mark.parametrize(("kind", "count"), [(fb.ResNet18, 11_173_962), (fb.ResNet34, 21_282_122)])
def test_the_resnets_have_the_known_sizes_for_cifar10(kind, count):
    assert sum(each.numel() for each in kind([3, 32, 32], 10).parameters()) == count


@pytest.mark.parametrize("kind", [fb.SmallCNN, fb.MLP, fb.ResNet18])
@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 45, 7), (4, 1, 1)])
def test_image_networks_take_any_size(kind, shape):
    assert kind(shape, 7)(torch.randn(2, *shape)).shape == (2, 7)


@pytest.mark.parametrize(("kind", "options"), TEXT_NETWORKS)
def test_padding_changes_no_prediction(kind, options):
    network = kind(20, 3, **options).eval()
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    texts = [[5], [3, 9], [4, 2, 19, 7, 7]]
    padded = torch.tensor([text + [0] * (8 - len(text)) for text in texts])
    alone = torch.cat([network(torch.tensor([text])) for text in texts])
    torch.testing.assert_close(network(padded), alone)
    assert network(torch.zeros(1, 3, dtype=torch.long)).isfinite().all()


def test_the_steps_of_recurrent_dropout_are_torchs_lstm_when_nothing_is_dropped():
    network, tokens = fb.TextLSTM(20, 3, recurrent_dropout=1e-12), torch.randint(1, 20, (4, 6))
    torch.testing.assert_close(network.train()(tokens), network.eval()(tokens))


def test_recurrent_dropout_acts_only_on_the_state_that_is_fed_back():
    network = fb.TextLSTM(20, 3, recurrent_dropout=0.5).train()
    one_word, two_words = torch.tensor([[4]]), torch.tensor([[4, 5]])
    assert network(one_word).equal(network(one_word))
    assert not network(two_words).equal(network(two_words))


@pytest.mark.parametrize("name", ["glove.txt", "glove.txt.gz", "glove.zip"])
def test_glove_words_are_looked_up_before_stemming(tmp_path, name):
    path = write_glove(tmp_path / name.replace(".zip", ".25d.txt"))
    if name.endswith(".zip"):
        with zipfile.ZipFile(name, "w") as archive:
            archive.write(write_glove(tmp_path / "glove.50d.txt", 50), "glove.50d.txt")
            archive.write(path, path.name)
    tokenizer = Tokenizer(fb.Text(stem=True), ("love", "café", "other"))
    network = fb.TextMLP(tokenizer.size, 2, glove=True)
    network.embedding.use_vocabulary(tokenizer.word_id, name)
    love, cafe, other = network.embedding.weight[2:]
    assert (love.tolist(), cafe.tolist()) == ([1] * 25, [5] * 25)
    assert other.abs().max() < 1


@pytest.mark.parametrize("width", [24, 50])
def test_a_glove_file_of_another_width_is_refused(tmp_path, width):
    with pytest.raises(fb.UserError, match=f"has {width} numbers, but .* embedding_size is 25"):
        read_glove(write_glove(tmp_path / "glove.txt", width), 25, lambda word: 2)
