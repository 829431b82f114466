"""tilewise.torch.einsum against torch.einsum, and its derivatives against finite differences."""

import pytest

import tilewise as tw

torch = pytest.importorskip("torch")
from tilewise.torch import einsum  # noqa: E402

CASES = [
    ("ik,kj->ij", [(2, 3), (3, 2)]),
    ("ik,kj", [(2, 1), (3, 2)]),
    ("...ik,...kj->...ij", [(2, 1, 2, 3), (2, 3, 1)]),
    ("...i,...i->i", [(2, 3), (2, 1, 3)]),
    ("ii", [(3, 3)]),
    ("iji,jk->ik", [(2, 3, 2), (3, 2)]),
    ("iij,k->k", [(2, 2, 3), (2,)]),
    ("ij->", [(2, 3)]),
    ("i,,j,ij->ji", [(2,), (), (3,), (2, 3)]),
    ("ik,kj->ij", [(2, 0), (0, 2)]),
]


@pytest.fixture
def place(tuned_device):
    if tuned_device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return tuned_device


def tensors(shapes, place, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    drawn = (torch.randn(shape, dtype=dtype, generator=generator) for shape in shapes)
    return [x.to(place).requires_grad_() for x in drawn]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("equation, shapes", CASES)
def test_values_and_two_orders_of_derivatives(place, equation, shapes, dtype):
    operands = tensors(shapes, place, dtype)

    def function(*args):
        return einsum(equation, *args)

    torch.testing.assert_close(function(*operands), torch.einsum(equation, *operands))
    assert torch.autograd.gradcheck(function, operands, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, operands, fast_mode=True)


def test_calling_conventions_and_views(place):
    a, b = tensors([(4, 3), (3, 4)], place, torch.complex128)
    a, b = a.conj()[::2], b.conj().imag[:1].expand(3, 4)
    expected = a @ b.to(a.dtype)
    torch.testing.assert_close(einsum("ik, kj -> ij", [a, b]), expected)
    torch.testing.assert_close(einsum(a, [..., 1], b, [1, 2], [..., 2]), expected)
    torch.testing.assert_close(einsum(",ij", torch.tensor(2.0), b), 2 * b)


def test_real_and_complex_operands_mix(place):
    operands = tensors([(2, 3)], place) + tensors([(3,)], place, torch.complex128)
    assert torch.autograd.gradcheck(lambda *args: einsum("ij,j", *args), operands)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int32])
def test_other_types(place, dtype):
    a = torch.arange(6, device=place).reshape(2, 3)
    expected = torch.tensor([[5, 14], [14, 50]], device=place, dtype=dtype)
    torch.testing.assert_close(einsum("ik,jk", a.to(dtype), a.to(dtype)), expected)
    with torch.autocast(place, torch.bfloat16):
        assert einsum("ik,jk", a.float(), a.float()).dtype == torch.bfloat16


def test_function_transforms(place):
    a, b = tensors([(3, 3, 5), (3, 2)], place)
    for transform in (torch.func.jacrev, torch.func.hessian, lambda f: torch.vmap(f, (2, None))):
        first = a if transform.__name__ == "<lambda>" else a[..., 0]
        actual, expected = (
            transform(lambda x, y, f=f: f("ii,ij->j", x, y) ** 2)(first, b)
            for f in (einsum, torch.einsum)
        )
        torch.testing.assert_close(actual, expected)


def test_work_follows_the_current_stream(cuda):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    for _ in range(2):  # the first round compiles, and so waits
        with torch.cuda.stream(torch.cuda.Stream()):
            a = torch.zeros(2048, 2048, device="cuda")
            torch.cuda._sleep(50_000_000)
            a += 1
            assert einsum("ik,kj", a, a).min().item() == 2048


def test_bad_operands_are_refused():
    a = torch.ones(2, 3)
    for arguments in [
        ("ij,j", a, a[:, 0]),
        ("ij", a.numpy()),
        ("ij", a.to_sparse()),
        ("ij->ii", a),
    ]:
        with pytest.raises(tw.InvalidError):
            einsum(*arguments)


@pytest.mark.parametrize("subscripts", ["ij->", "ii", "ij->i", "ij->ji"])
def test_integers_widen_as_in_pytorch(subscripts):
    x = torch.full((3, 3), 100, dtype=torch.int8)
    torch.testing.assert_close(einsum(subscripts, x), torch.einsum(subscripts, x))
