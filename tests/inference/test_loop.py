import weakref
from itertools import count, islice

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from lesionkit.data.dataset import PIXELS
from lesionkit.inference.loop import run_inference, stack_inputs
from lesionkit.inference.predictor import Predictor, PreparedImage
from tests.inference.untrained import CLASSES, create_card

BATCH_SIZES = st.integers(1, 6)


@given(st.lists(st.integers(-100, 100), max_size=30), BATCH_SIZES)
def test_run_inference_yields_each_items_outputs_in_order_from_full_batches(values, batch_size):
    batch_sizes = []

    def run_batch(inputs):
        batch_sizes.append(len(inputs["x"]))
        return [2 * inputs["x"], inputs["x"] + inputs["index"]]

    items = [{"x": np.array(value), "index": np.array(index)} for index, value in enumerate(values)]
    outputs = list(run_inference(run_batch, items, stack_inputs, batch_size))
    assert outputs == [(2 * value, value + index) for index, value in enumerate(values)]
    assert batch_sizes == [len(values[start : start + batch_size]) for start in range(0, len(values), batch_size)]


@given(st.integers(0, 30), BATCH_SIZES)
def test_run_inference_consumes_only_the_batches_of_the_requested_outputs(output_count, batch_size):
    items = count()
    outputs = run_inference(lambda inputs: [inputs["x"]], items, lambda batch: {"x": np.array(batch)}, batch_size)
    assert list(islice(outputs, output_count)) == [(index,) for index in range(output_count)]
    assert output_count <= next(items) < output_count + batch_size


@given(st.lists(st.booleans(), max_size=40), BATCH_SIZES)
@example([True] * 200, 4)
@example([True, *[False] * 100, True], 4)
def test_predict_prepared_keeps_order_around_errors_and_holds_at_most_two_batches(readability, batch_size):
    references = []

    def generate_items():
        for index, is_readable in enumerate(readability):
            inputs = {PIXELS: np.array(index)}
            item = PreparedImage(str(index), inputs) if is_readable else PreparedImage(str(index), error=f"{index}!")
            references.append(weakref.ref(item))
            assert sum(reference() is not None for reference in references) <= 2 * batch_size
            yield item

    def run_batch(inputs):
        """Return each index as a probability, and flag the odd ones."""
        assert 1 <= len(inputs[PIXELS]) <= batch_size
        return [np.repeat(inputs[PIXELS][:, None] / 256, len(CLASSES), axis=1), 2 * (inputs[PIXELS] % 2)]

    predictor = Predictor(create_card("unused"), run_batch, {}, np.zeros((0, 8), np.uint8))
    predictor.batch_size = batch_size
    predictions = predictor.predict_prepared(generate_items())
    assert not references
    for index, (prediction, is_readable) in enumerate(zip(predictions, readability, strict=True)):
        assert len(references) <= index + batch_size
        assert (prediction.image, prediction.error) == (str(index), "" if is_readable else f"{index}!")
        assert prediction.probabilities == (dict.fromkeys(CLASSES, index / 256) if is_readable else None)
        assert prediction.unfamiliar == (is_readable and index % 2 == 1)
