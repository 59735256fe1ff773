import pytest
import safetensors.torch
import timm
import torch
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from ageflow import AgeflowError
from ageflow.features.backbone import Backbone
from ageflow.features.networks import check_input_size, download_weights, load_pretrained_network

VIT, CONVNET = "test_vit.r160_in1k", "test_efficientnet.r160_in1k"


class FakeHub:
    """Serves randomly initialized networks. `latest` is the commit of the main branch."""

    def __init__(self, directory):
        self.directory, self.latest, self.filename = directory, "a" * 40, "model.safetensors"
        self.requests = []

    def download_file(self, repository, filename, revision):
        self.requests.append((repository, revision))
        if filename != self.filename:
            raise EntryNotFoundError(filename)
        path = self.directory / repository / (revision or self.latest) / filename
        if not path.exists():
            path.parent.mkdir(parents=True)
            name = repository.removeprefix("timm/")
            is_small = name.startswith("test_")
            weights = timm.create_model(name).state_dict() if is_small else {}
            safetensors.torch.save_file(weights, path)
        return path


@pytest.fixture
def hub(tmp_path, monkeypatch):
    fake_hub = FakeHub(tmp_path)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", fake_hub.download_file)
    return fake_hub


def create_backbone(network, size=None):
    return Backbone(network=network, revision=None, size=size, span=1.3, mirror=False)


@pytest.mark.parametrize("name", ["hf-hub:someone/else", "local-dir:.", "../x"])
def test_load_pretrained_network_accepts_only_timm_names(name):
    with pytest.raises(AgeflowError, match="not among"):
        load_pretrained_network(name, None, 112)


def test_backbone_keeps_its_weights_after_hub_update(hub, model):
    fitted = create_backbone(CONVNET, 64).fit(model.front_end).eval()
    assert fitted.settings["revision"] == "a" * 40
    hub.latest = "b" * 40
    loaded = Backbone(**{k: v for k, v in fitted.settings.items() if k != "name"}).eval()
    loaded.load_state_dict(fitted.get_stored_state())
    torch.testing.assert_close(loaded.fetch_weights().state_dict(), fitted.state_dict())


def test_default_revision_applies_only_to_default_network(hub, config):
    for overrides in [(), (f"features.backbone.network={CONVNET}",)]:
        settings = config("features=backbone", *overrides).features["backbone"]
        download_weights(settings["network"], settings["revision"])
    assert [revision and revision[:7] for _, revision in hub.requests] == ["4610ca1", None]


def test_download_weights_uses_network_repository_and_file(hub):
    hub.filename = "open_clip_model.safetensors"
    path, _ = download_weights("vit_base_patch16_clip_quickgelu_224.openai", None)
    assert (path.parts[-3], path.name) == ("vit_base_patch16_clip_224.openai", hub.filename)


def test_download_weights_refuses_pickled_weights(hub):
    hub.filename = "pytorch_model.bin"
    with pytest.raises(AgeflowError, match="has no safetensors file"):
        download_weights(VIT, None)


def test_download_weights_explains_offline_failure(monkeypatch):
    def fail_download(*_, revision):
        raise LocalEntryNotFoundError("offline")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail_download)
    with pytest.raises(AgeflowError, match=r"could not be fetched .* HF_HOME"):
        download_weights(VIT, None)


@pytest.mark.usefixtures("hub")
def test_backbone_selects_size_that_suits_patches(model):
    assert create_backbone(VIT).fit(model.front_end).settings["size"] == 160
    assert create_backbone(CONVNET).fit(model.front_end).settings["size"] == 168
    with pytest.raises(AgeflowError, match=r"size=168 does not suit .* patch size .* size=null"):
        create_backbone(VIT, 168).fit(model.front_end)


def test_check_input_size_refuses_dropped_pixels():
    network = timm.create_model("test_convnext", num_classes=0)
    check_input_size(network, 64)
    with pytest.raises(AgeflowError, match="patches of 4 would drop 2 of 66 columns"):
        check_input_size(network, 66)
