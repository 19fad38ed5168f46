import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from gymnasium.vector.utils import concatenate, create_empty_array
from helpers import make_state

import ddqn_lab as lab
from ddqn_lab.envs.spaces import ObservationEncoder
from ddqn_lab.storage.migrations import ENCODERS
from test_ddqn import SEED

PIXEL = Box(0, 255, (1,), np.uint8)


def preprocess(space, observation, version=4):
    encoder = ENCODERS[version](space)
    return encoder.stack_rows([encoder.encode(observation)]).convert_to_inputs("cpu")[0].numpy()


def count_stored_bytes(space):
    return sum(array.nbytes for array in ObservationEncoder(space).encode(space.sample()))


@pytest.mark.parametrize(
    "space",
    [
        Discrete(19, start=2),
        MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-2, 0]]),
        MultiBinary([2, 3]),
        Box(0, 1, ()),
        Box(-1, 1, (3,), np.float64),
        Box(0, 60_000, (3,), np.uint16),
        Box(3, 4, (50,), np.uint8),
        Text(3, charset="ab"),
        Dict(a=Box(0, 1, (2, 2)), b=Dict(c=Discrete(3)), d=Box(0, 1, (4, 50))),
        Tuple([Discrete(2), MultiDiscrete([2, 3])]),
        gym.spaces.OneOf([Box(0, 1, (2,)), Box(0, 1, (3,))]),
    ],
)
def test_encoder_matches_gymnasium_flatten(space):
    space.seed(SEED)
    observations = [space.sample() for _ in range(5)]
    encoder = ObservationEncoder(space)
    inputs = encoder.stack_rows(list(map(encoder.encode, observations))).convert_to_inputs("cpu")
    expected = [np.float32(gym.spaces.flatten(space, item)).tolist() for item in observations]
    assert inputs.tolist() == expected
    batch = concatenate(space, observations, create_empty_array(space, 5))
    assert encoder.encode_batch(batch, 5).convert_to_inputs("cpu").tolist() == expected


@pytest.mark.parametrize("shape", [(2, 6, 6), (4, 16, 12), (16, 12, 4), (4, 16, 12, 3), (20, 200)])
def test_encoder_keeps_image_shape_and_scales_to_unit_range(shape):
    space = Box(0, 255, shape, np.uint8, seed=SEED)
    image = space.sample()
    assert np.array_equal(preprocess(space, image), image / np.float32(255))


@pytest.mark.parametrize("other", [Box(0, 9, (1,), np.uint8), Box(0, 9, (1,))])
def test_encoder_scales_only_the_image_in_a_dict(other):
    expected = [7, 1]
    space = Dict(count=other, image=PIXEL)
    assert preprocess(space, dict(count=[7], image=[255])).tolist() == expected


@pytest.mark.parametrize(
    "version, dtype, expected",
    [(1, np.uint8, [0.2, 1]), (2, np.uint8, [51, 1]), (1, float, [51, 255]), (2, float, [51, 255])],
)
def test_encoder_of_an_earlier_version_scales_as_it_did(version, dtype, expected):
    space = Dict(count=Box(0, 99, (1,), dtype), image=PIXEL)
    inputs = preprocess(space, dict(count=[51], image=[255]), version=version)
    assert inputs.tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    "space, expected_bytes",
    [
        (Discrete(5000), 8),
        (Box(0, 255, (2, 6, 6), np.uint8), 72),
        (Dict(image=Box(0, 255, (20, 20), np.uint8), speed=Box(0, 1, (1,))), 400 + 4),
    ],
)
def test_encoder_stores_compactly(space, expected_bytes):
    assert count_stored_bytes(space) == expected_bytes


def test_encoder_accepts_whole_floats_for_an_integer_space():
    assert preprocess(Box(0, 9, (1,), np.uint8), np.array([3.0])).item() == 3


@pytest.mark.parametrize(
    "space, observation, message",
    [
        (Box(0, 1, (1,), np.uint8), [0.1], "Box of floats"),
        (PIXEL, [300], "Box of floats"),
        (Dict(a=Box(0, 1, (1,), int)), {"a": [0.9]}, "Box of floats"),
        (Tuple([Box(0, 1, (1,), bool)]), ([0.1],), "Box of floats"),
        (Box(0, 1, (1,)), 0.0, r"got shape \(\)"),
        (Discrete(2, start=1), 0, "0 is not in Discrete"),
        (Discrete(2, start=1), 3, "3 is not in Discrete"),
        (MultiDiscrete([3, 3]), [3, 1], "is not in MultiDiscrete"),
        (Tuple([MultiDiscrete([3], start=[1])]), ([0],), "is not in MultiDiscrete"),
        (Dict(a=Discrete(2)), {"b": 0}, r"keys \['a'\]"),
        (Tuple([Discrete(2)]), (0, 1), "1 items"),
    ],
)
def test_encoder_rejects_an_observation_that_it_would_misread(space, observation, message):
    with pytest.raises(lab.InputError, match=message):
        ObservationEncoder(space).encode(observation)


@pytest.mark.parametrize(
    "space", [gym.spaces.Sequence(Discrete(2)), gym.Space(), Dict(a=PIXEL, b=gym.Space())]
)
def test_encoder_rejects_a_space_without_fixed_size(space):
    with pytest.raises(lab.InputError, match="fixed size"):
        ObservationEncoder(space)


def test_encoder_names_the_key_of_a_custom_space():
    class MissionSpace(gym.Space):
        pass

    with pytest.raises(lab.InputError, match=r"got \[mission\] .*MissionSpace"):
        ObservationEncoder(Dict(image=PIXEL, mission=MissionSpace()))


def test_inputs_are_a_copy_that_a_network_may_modify():
    state = make_state(3)
    state.observations.convert_to_inputs("cpu").zero_()
    assert state.get_row()[0].item() == 3


def test_state_prints_as_numbers():
    assert str(make_state(3)) == "State([3.])"
