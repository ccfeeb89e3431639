"""bench's drivers for convolution, pooling, resampling, reduction, the norms and softmax."""

import attrs
import numpy as np
import pytest
from bench_harness import bench, listed, problem

from dnnpy.bench import fill, library, reference
from dnnpy.bench.problem import Skip

CASES = [
    "--conv --dt=u8:s8:f32 --attr-scales=wei:per_oc --attr-zero-points=src:common:3 "
    "g2ic4oc6_ih7oh4kh3sh2dh1ph2",
    "--deconv --attr-post-ops=relu ic3oc5_iw4ow9kw3sw2pw0",
    "--pool --alg=avg_np --dt=s8:f32 --tag=axb ic9_ih7oh4kh3sh2ph1",
    "--resampling --alg=linear --attr-post-ops=sum ic3_ih4oh9_iw7ow5",
    "--reduction --alg=norm_lp_sum --p=2 --eps=0.5 5x7x3:5x1x3",
    "--lnorm --flags=CHM --attr-scales=src:common:64 --attr-post-ops=add:f32:per_oc 3x2x19",
    "--lnorm --flags=GC --inplace=true 3x19",
    "--gnorm --flags=CH --tag=axb g2ic6ih3eps0.5",
    "--softmax --alg=LOGSOFTMAX --axis=0 7x3",
]


@pytest.mark.parametrize("case", CASES)
def test_one_slightly_wrong_value_is_found(stream, case):
    described = problem(case)
    pd = library.describe(stream.engine, described)
    data = fill.fill(described, np.random.default_rng(0))
    got = library.Arguments(stream, described, pd).outputs_for(pd.create(), data)
    assert not reference.mismatches(described, data, got)
    got["dst"].flat[np.abs(got["dst"]).argmax()] *= 1.0001
    assert reference.mismatches(described, data, got)[0].startswith("1 of")


@pytest.mark.parametrize(
    ("case", "src", "dst", "settings"),
    [
        ("--conv g1ic3oc8ih224oh112kh7sh2ph3", (2, 3, 224, 224), (2, 8, 112, 112), [(3, 2)] * 2),
        ("--conv --mb=5 ic3oc8_ih8kh3sh2_iw8kw3", (5, 3, 8, 8), (5, 8, 3, 6), [(0, -1), (0, 0)]),
        ("--deconv ic3oc8_iw4kw3sw2pw1", (2, 3, 4), (2, 8, 7), [(1, 1)]),
        ("--pool ic3_id9od4kd3sd3dd1", (2, 3, 9, 9, 9), (2, 3, 4, 4, 4), [(2, 3)] * 3),
    ],
)
def test_windows_follow_benchdnns_rules(case, src, dst, settings):
    found = problem(case)
    assert (found.tensors["src"].dims, found.tensors["dst"].dims) == (src, dst)
    assert list(found.settings["padding"]) == settings


def test_a_src_scale_multiplies_a_norms_result():
    scaled = problem("--lnorm --attr-scales=src:common:64+dst:common:2 4x8")
    assert attrs.astuple(scaled.post_ops[0])[:3] == ("eltwise", "linear", 64)
    assert list(scaled.scales) == ["dst"]


def test_max_ops_counts_a_convolutions_multiply_adds():
    assert len(listed("--conv --max-ops=1728 --mb=2,3 ic3oc8iw14kw3")) == 1


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("--conv --dir=BWD_D ic1oc1iw3kw1", "out of scope: backward conv"),
        ("--conv --attr-scales=src:per_oc ic2oc1iw3kw1", "no such mask"),
        ("--pool --alg=avg_np ic1iw3kw2pw2", "wholly in the padding"),
        ("--reduction 2x3:2x3", "must differ"),
        ("--gnorm g4ic6", "g does not divide ic"),
    ],
)
def test_skips(case, reason):
    with pytest.raises(Skip, match=reason):
        problem(case)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("--conv ic3iw4kw1", "lacks oc"),
        ("--pool ic3iw4", "needs k"),
        ("--pool ic3id4ih4", "only one"),
    ],
)
def test_bad_problems(capsys, case, message):
    report = bench(capsys, case)
    assert report.status == 2 and message in report.errors
