import pytest

from tritoncore.config import check_ensemble

ENSEMBLE = """\
name: "pipeline" max_batch_size: 4
input { name: "IN" data_type: TYPE_FP32 dims: [ 3 ] }
output { name: "OUT" data_type: TYPE_FP32 dims: [ 3 ] }
ensemble_scheduling {
  step { model_name: "first" model_version: -1
    input_map { key: "x" value: "IN" }
    output_map { key: "y" value: "middle" } }
  step { model_name: "second" model_version: 2
    input_map { key: "x" value: "middle" }
    output_map { key: "y" value: "OUT" } }
}
"""
STEP = """\
max_batch_size: 4
input { name: "x" data_type: TYPE_FP32 dims: [ 3 ] }
output { name: "y" data_type: TYPE_FP32 dims: [ -1 ] }
"""


@pytest.fixture
def check(parse, config_file):
    def check(ensemble=ENSEMBLE, second=STEP):
        models = {("first", -1): parse(STEP), ("second", 2): second and parse(second)}
        problems = check_ensemble(parse(ensemble), lambda *key: models.get(key), source=config_file)
        return [(problem.line, problem.message) for problem in problems]

    return check


@pytest.mark.parametrize(
    "second",
    [
        STEP,
        None,
        "max_batch_size: 8",
        STEP + 'input { name: "extra" data_type: TYPE_FP32 dims: [ 1 ] optional: true }',
        STEP.replace("size: 4", "size: 0").replace("dims: [", "dims: [ -1,"),
    ],
)
def test_sound_wiring(check, second):
    assert check(second=second) == []


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ('"x" value: "middle"', '"x" value: "midle"', 9, "step 2 ('second') reads tensor 'midle'"),
        ('value: "OUT"', 'value: "RESULT"', 3, "no step produces ensemble output 'OUT'"),
        ('"y" value: "middle"', '"y" value: "OUT"', 10, "tensor 'OUT' comes from both"),
        ('"y" value: "middle"', '"y" value: "IN"', 7, "comes from both ensemble input 'IN'"),
        ('value: "IN"', 'value: "OUT"', 5, "-> 'middle' -> step 2 ('second') -> 'OUT' ->"),
        ('value: "IN"', 'value: "OUT"', 2, "no step reads ensemble input 'IN'"),
        ('key: "x" value: "IN"', 'key: "IN" value: "x"', 6, "step 1 ('first') has no input 'IN'"),
        ('"y" value: "OUT"', '"z" value: "OUT"', 10, "step 2 ('second') has no output 'z'"),
        ("model_version: 2", "", 8, "when model_version is left out"),
        ('"second"', '"pipeline"', 8, "is the ensemble itself"),
        ("max_batch_size: 4", "max_batch_size: 8", 5, "step 1 ('first') only of 4"),
    ],
)
def test_faults_in_the_ensemble(check, old, new, line, message):
    problems = check(ENSEMBLE.replace(old, new))
    assert any(at == line and message in text for at, text in problems), problems


@pytest.mark.parametrize(
    ("second", "line", "message"),
    [
        (STEP + 'input { name: "mask" }', 8, "step 2 ('second') needs input 'mask'"),
        (STEP.replace("FP32", "FP16", 1), 9, "but TYPE_FP16 as input 'x' of step 2 ('second')"),
        (STEP.replace("[ -1 ]", "[ 5 ]"), 3, "'OUT' has shape [-1, 5] as output 'y' of step 2"),
        (STEP.replace("[ 3 ]", "[ 3, 1 ]"), 9, "but [-1, 3, 1] as input 'x' of step 2"),
    ],
)
def test_steps_that_do_not_fit(check, second, line, message):
    ((at, text),) = check(second=second)
    assert at == line
    assert message in text
