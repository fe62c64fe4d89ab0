"""Every transform, as something to do to a function of tensors.

A *wrapper* gives a function that computes the same. A *use* calls the function, or differentiates
it, and gives a tuple of tensors. Any wrapper can go inside any use, and around many of them.
"""

import contextlib
import io

import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

# A wrapper takes the function, and examples of its arguments that are not those it will get.


def unchanged(function, examples):
    return function


def inside(context):
    def wrapper(function, examples):
        def wrapped(*arguments):
            with context():
                return function(*arguments)

        return wrapped

    return wrapper


def compiled(backend, **options):
    def wrapper(function, examples):
        torch.compiler.reset()
        return torch.compile(function, backend=backend, **{"fullgraph": True, **options})

    return wrapper


class AsModule(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def exported(strict=False, then=lambda program: program):
    """The examples need no gradient, and the program must not hold to that."""

    def wrapper(function, examples):
        torch.compiler.reset()
        return then(torch.export.export(AsModule(function), examples, strict=strict)).module()

    return wrapper


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(io.BytesIO(file.getvalue()))


def made_fx(**options):
    def wrapper(function, examples):
        return make_fx(with_arity(function, len(examples)), **options)(*examples)

    return wrapper


def symbolically_traced(function, examples):
    return torch.fx.symbolic_trace(with_arity(function, len(examples)))


def with_arity(function, count):
    return {
        2: lambda a, b: function(a, b),
        3: lambda a, b, c: function(a, b, c),
        4: lambda a, b, c, d: function(a, b, c, d),
    }[count]


def jit_traced(function, examples):
    return torch.jit.trace(with_arity(function, len(examples)), examples, check_trace=False)


def checkpointed(**options):
    return lambda function, examples: lambda *a: checkpoint.checkpoint(function, *a, **options)


def saving_everything():
    return checkpoint.create_selective_checkpoint_contexts(
        lambda *_, **__: checkpoint.CheckpointPolicy.MUST_SAVE
    )


class Tagged(torch.Tensor):
    """A subclass that only comes back from each function."""


def tagged(function, examples):
    def wrapped(*arguments):
        value = function(*(x.as_subclass(Tagged) for x in arguments))
        assert type(value) is Tagged
        return value.as_subclass(torch.Tensor)

    return wrapped


class Pair(torch.autograd.Function):
    """To and from a subclass that, like DTensor, runs each operator on the tensors inside it."""

    @staticmethod
    def forward(ctx, x):
        return x.a.clone() if isinstance(x, TwoTensor) else TwoTensor(x.clone(), x.clone())

    @staticmethod
    def backward(ctx, upstream):
        return Pair.apply(upstream)


def paired(function, examples):
    return lambda *arguments: Pair.apply(function(*map(Pair.apply, arguments)))


def negative_bits(function, examples):
    def hidden(x):
        if not x.is_floating_point():
            return x
        view = torch.complex(torch.zeros_like(x), -x).conj().imag
        assert view.is_neg()
        return view

    return lambda *arguments: function(*map(hidden, arguments))


def vmapped(function, examples):
    return lambda *a: torch.vmap(function)(*(torch.stack([x, x]) for x in a))[1]


def functionalized(function, examples):
    return torch.func.functionalize(function)


def autocast():
    return torch.autocast("cpu")


def on_meta_by_default():
    return torch.device("meta")


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        return operator(*arguments, **(keywords or {}))


# A use takes the function, its inputs and its constants.


def pattern(like):
    """Fixed numbers of both signs, exact in any dtype."""
    steps = torch.arange(like.numel(), device="cpu").reshape(like.shape)
    return ((steps * 5 % 7 - 2.5) / 2).to(like.dtype)


def leaves(inputs):
    return tuple(x.detach().requires_grad_() for x in inputs)


def of_inputs(function, constants):
    return lambda *inputs: function(*inputs, *constants)


def scalar(function, constants):
    def total(*inputs):
        value = function(*inputs, *constants)
        return (value * pattern(value)).sum()

    return total


def backward(function, inputs, constants):
    inputs = leaves(inputs)
    value = function(*inputs, *constants)
    value.backward(pattern(value))
    return value, *(x.grad for x in inputs)


def backward_twice(function, inputs, constants):
    inputs = leaves(inputs)
    value = function(*inputs, *constants)
    value.backward(pattern(value), retain_graph=True)
    value.sum().backward()
    return value, *(x.grad for x in inputs)


def value_under(context):
    def use(function, inputs, constants):
        inputs = leaves(inputs)
        with context():
            value = function(*inputs, *constants)
        assert not value.requires_grad
        return (value,)

    return use


def backward_under(context):
    def use(function, inputs, constants):
        inputs = leaves(inputs)
        value = function(*inputs, *constants)
        upstream = pattern(value)
        with context():
            return torch.autograd.grad(value, inputs, upstream)

    return use


@contextlib.contextmanager
def detecting_anomalies():
    with torch.autograd.set_detect_anomaly(True):
        yield


def penalty(function, inputs, constants, *, order=2):
    """Differentiates the gradient, by the inputs and by the upstream gradient."""
    inputs = leaves(inputs)
    value = function(*inputs, *constants)
    (upstream,) = leaves([pattern(value)])
    first = torch.autograd.grad(value, inputs, upstream, create_graph=True)
    total = value.sum() + sum(x.square().sum() for x in first)
    second = torch.autograd.grad(total, (*inputs, upstream), create_graph=True)
    if order == 2:
        return *first, *second
    third = torch.autograd.grad(sum(x.square().sum() for x in second), inputs)
    return *first, *second, *third


def batched_backward(function, inputs, constants):
    inputs = leaves(inputs)
    value = function(*inputs, *constants)
    upstreams = torch.stack([pattern(value), torch.ones_like(value)])
    return torch.autograd.grad(value, inputs, upstreams, is_grads_batched=True)


def vmap_of_backward(function, inputs, constants):
    inputs = leaves(inputs)
    value = function(*inputs, *constants)
    upstreams = torch.stack([pattern(value), torch.ones_like(value)])
    return torch.vmap(lambda upstream: torch.autograd.grad(value, inputs, upstream))(upstreams)


def batched_hessian(function, inputs, constants):
    def of_the_last(x):
        return scalar(function, constants)(*inputs[:-1], x)

    return (torch.autograd.functional.hessian(of_the_last, inputs[-1], vectorize=True),)


def forward_mode(function, inputs, constants):
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(x, pattern(x)) for x in inputs]
        return tuple(forward_ad.unpack_dual(function(*duals, *constants)))


def func_grad(function, inputs, constants):
    return torch.func.grad(scalar(function, constants), tuple(range(len(inputs))))(*inputs)


def func_jvp(function, inputs, constants):
    return torch.func.jvp(of_inputs(function, constants), inputs, tuple(map(pattern, inputs)))


def func_hessian(function, inputs, constants):
    return (torch.func.hessian(scalar(function, constants))(*inputs),)


def around(wrapper, use):
    """The use as a whole, with the wrapper around it."""

    def combined(function, inputs, constants):
        count = len(inputs)
        examples = tuple(x.flip(0) if x.dim() else x / 2 for x in (*inputs, *constants))
        whole = wrapper(lambda *a: use(function, a[:count], a[count:]), examples)
        return tuple(whole(*inputs, *constants))

    return combined
