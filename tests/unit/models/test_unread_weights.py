"""A model that is built for a resume lacks only what a checkpoint holds."""

import pytest
import torch
from published import FAMILIES, make_published

from slurmrl.models.loading import load_model
from slurmrl.trainers.text.layers import attention  # noqa: F401 (it registers itself)


@pytest.mark.parametrize("family", FAMILIES)
def test_what_is_left_unread_trains_and_all_else_is_as_ever(tmp_path, family):
    folder = make_published(tmp_path / family, family)
    usual, hollow = (load_model(folder, "bfloat16", {}, restores=each) for each in (False, True))
    parameters = dict(hollow.named_parameters())
    assert not usual.unread and hollow.unread >= parameters.keys()
    assert all(p.requires_grad and not p.any() for p in parameters.values())
    layouts = [{n: (p.shape, p.dtype) for n, p in m.named_parameters()} for m in (usual, hollow)]
    assert layouts[0] == layouts[1]
    buffers = [dict(model.named_buffers()) for model in (usual, hollow)]
    torch.testing.assert_close(*buffers, rtol=0, atol=0)
