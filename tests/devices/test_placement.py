import pytest
from google.protobuf import text_format

from tritoncore.backend import Backend, Code, ModelConfig, ServingError, placement
from tritoncore.devices.gpus import Gpu, Inventory
from tritoncore.settings import Settings

NEW, OLD = Gpu(0, "GPU-a", "New", "12.0", 1), Gpu(1, "GPU-b", "Old", "7.5", 0)
ANY = ("CPU", "GPU", "MODEL")


@pytest.fixture
def place(monkeypatch):
    def place(text, gpus=(NEW, OLD), kinds=ANY, trial="", **settings):
        monkeypatch.setattr(placement, "inventory", lambda: Inventory(gpus, problem="no driver"))
        config = text_format.Parse(f'name: "m" backend: "b" {text}', ModelConfig())
        backend = Backend(
            device_kinds=kinds, default_cpu_instances=2, default_model_filename="f", gpu_trial=trial
        )
        return placement.place(config, backend, Settings(**settings))

    return place


def group(text):
    return f"instance_group {{ {text} }}"


@pytest.mark.parametrize(
    ("text", "options", "devices"),
    [
        ("", {}, [0, 1]),
        ("", {"gpus": ()}, [None, None]),
        ("", {"kinds": ("CPU",)}, [None, None]),
        ("", {"min_supported_compute_capability": 8.0}, [0]),
        (group("count: 2 kind: KIND_GPU"), {}, [0, 1, 0, 1]),
        (group("count: 2 kind: KIND_GPU gpus: [0, 1]"), {}, [0, 1, 0, 1]),
        (group("gpus: 1") + group("kind: KIND_CPU count: 1"), {}, [1, None]),
        (group("kind: KIND_MODEL"), {}, [None]),
        (group("gpus: 0 passive: true"), {}, [0]),
        (group('name: "x" gpus: [0, 0]') + group('name: "x" gpus: 0') * 2, {}, [0, 0, 0, 0]),
    ],
)
def test_where_instances_go(place, text, options, devices):
    placements = place(text, **options)
    assert [each.device_id for each in placements] == devices
    assert len({each.name for each in placements}) == len(devices)


def test_groups_are_filled_in(place):
    first, second = place("")
    assert first.group is second.group
    assert str(first.group).split() == 'name: "m" count: 1 gpus: 0 gpus: 1 kind: KIND_GPU'.split()  # noqa: SIM905
    assert (first.gpu_uuid, second.gpu_uuid) == ("GPU-a", "GPU-b")


def test_a_new_count_keeps_the_names_and_devices(place):
    few, many = ({(p.name, p.device_id) for p in place(group(f"count: {n}"))} for n in (1, 3))
    assert few < many


def test_files_follow_compute_capability(place):
    placements = place('cc_model_filenames { key: "7.5" value: "old" }')
    assert [each.model_filename for each in placements] == ["f", "old"]


def test_a_bad_id_lists_the_cards_and_does_not_blame_compute_capability(place):
    with pytest.raises(ServingError) as refusal:
        place(group("gpus: 2"))
    assert refusal.value.code is Code.INVALID_ARGUMENT
    assert NEW.describe() in refusal.value.message and OLD.describe() in refusal.value.message
    assert "below" not in refusal.value.message


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ("gpus: 1", {"min_supported_compute_capability": 8.0}, "GPU 1 is below --min-supported"),
        ("kind: KIND_GPU", {"gpus": ()}, "no driver.*--gpu-fallback-to-cpu"),
        ("gpus: 977", {"gpus": ()}, "'m_0'.*977"),
        ("gpus: 2", {"gpu_fallback_to_cpu": True}, "asks for GPU 2"),
        ("", {"gpus": (), "kinds": ("GPU",), "gpu_fallback_to_cpu": True}, "cannot run on the CPU"),
        ("kind: KIND_GPU", {"kinds": ("CPU",)}, "takes only KIND_CPU"),
        ("kind: KIND_CPU gpus: 0", {}, "cannot list 'gpus'"),
    ],
)
def test_refusals(place, text, options, words):
    with pytest.raises(ServingError, match=words):
        place(group(text), **options)


def test_a_card_that_fails_the_backends_trial_is_left_out(place, caplog):
    picky = "import os; assert os.environ['CUDA_VISIBLE_DEVICES'] != 'GPU-b', 'no code'"
    assert [each.device_id for each in place("", trial=picky)] == [0]
    assert "cannot use GPU 1: AssertionError: no code" in caplog.text
    with pytest.raises(ServingError, match="no code"):
        place(group("gpus: 1"), trial=picky)


def test_only_kind_auto_takes_the_cpu_when_the_backend_can_use_no_card(place, caplog):
    trial = "raise SystemExit('pip install more')"
    assert {each.kind for each in place("", trial=trial)} == {"CPU"}
    assert "runs on the CPU, because the backend cannot use GPU 0: pip install more" in caplog.text
    with pytest.raises(ServingError, match="pip install more"):
        place(group("kind: KIND_GPU"), trial=trial)


def test_a_full_card_does_not_send_a_model_to_the_cpu(place):
    assert {each.kind for each in place("", trial="raise SystemExit('out of memory')")} == {"GPU"}


def test_the_fallback_runs_gpu_groups_on_the_cpu_with_a_warning(place, caplog):
    placements = place(group("kind: KIND_GPU count: 3 gpus: [0, 1]"), (), gpu_fallback_to_cpu=True)
    assert [(each.kind, list(each.group.gpus)) for each in placements] == [("CPU", [])] * 3
    assert "because of --gpu-fallback-to-cpu" in caplog.text
