import pytest
import torch

import regraft
from regraft.replay import UnrecordableError
from regraft.replay.passes import drop_unused, fold_constants
from regraft.replay.printer import Printer
from regraft.replay.tape import Call, Constant, Value, leaves
from regraft.replay.tracer import trace
from tests.zoo import tiny_model


def traced():
    """The tape of a small step, and the module that has its weights."""
    module = torch.nn.LayerNorm(2)

    def forward(inputs):
        inputs["ids"].cos()
        return inputs["ids"][:, None] * (module.weight + 1).exp() * float(module.bias[0])

    tape = trace(forward, {"ids": torch.arange(3)})
    fold_constants(tape)
    drop_unused(tape)
    return tape, module


def test_the_printer_shows_recipes_and_what_python_read():
    tape, module = traced()
    tape.verify()
    assert Printer(module).tape(tape) == [
        "%0: int64[3] = input ids",
        "c0 = add(weight, 1)",
        "c1 = exp(c0)",
        "c2 = select(bias, 0, 0)",
        "Python has read c2",
        "%2: int64[3, 1] = unsqueeze(%0, 1)",
        "%5: float32[3, 2] = mul(%2, c1)",
        "%7: float32[3, 2] = mul(%5, 0.0)",
        "return %7",
    ]


def test_a_recipe_follows_the_models_tensors():
    tape, module = traced()
    (constant,) = (item for item in leaves([call.args for call in tape.calls]) if isinstance(item, Constant))
    torch.testing.assert_close(constant.tensor.detach(), torch.full([2], 2.0).exp())
    module.weight.data.fill_(-1)
    tape.forget_constants()
    assert constant.tensor.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda tape: tape.calls.pop(0), "reads %2 before it is defined"),
        (lambda tape: tape.calls.append(tape.calls[0]), "for the second time"),
        (lambda tape: tape.calls.pop(), "output"),
        (
            lambda tape: tape.calls.append(Call(torch.neg_, [torch.ones(1)], {}, [], has_effect=True)),
            "writes to a const",
        ),
        (lambda tape: tape.add_constant(Call(torch.neg, [Value(0)], {}, [])), "depends on the step"),
    ],
)
def test_the_verifier_names_what_is_wrong(damage, cause):
    tape, _ = traced()
    damage(tape)
    with pytest.raises(UnrecordableError, match=cause):
        tape.verify()


def test_a_step_is_described_with_the_names_of_its_weights():
    text = regraft.wrap(tiny_model("jamba")).describe_step()
    assert "= input positions" in text
    assert "model.layers.0.mamba.A_log" in text  # in the recipe of the scan's rate
    assert any("rate=c" in line for line in text.splitlines() if "SelectiveScan(" in line)
    assert any("q_proj" in line and "v_proj" in line for line in text.partition("\n\n")[0].splitlines())


def test_a_model_with_no_recording_says_why():
    engine = regraft.wrap(tiny_model("llama"), backend="torch")
    with pytest.raises(regraft.UnsupportedModelError, match="the torch backend has no replay"):
        engine.describe_step()
