"""Dense float64 curvature by finite differences, which shares nothing with the code under test."""

import torch


def flat(tensors):
    return torch.cat([t.detach().to_dense().flatten() for t in tensors])


def differences(function, params, h=1e-6):
    """The Jacobian of a flat function of the parameters. Frozen ones get zero columns."""
    columns = []
    for p in params:
        values = p.data.view(-1)
        for i, centre in enumerate(values.tolist()):
            ends = []
            for value in centre + h, centre - h:
                values[i] = value
                ends.append(function())
            values[i] = centre
            columns.append((ends[0] - ends[1]) / (2 * h) * p.requires_grad)
    return torch.stack(columns, 1)


def gradient(loss, params):
    live = [p for p in params if p.requires_grad]
    found = iter(torch.autograd.grad(loss, live, materialize_grads=True))
    return flat(next(found) if p.requires_grad else torch.zeros_like(p) for p in params)


def hessian(closure, params):
    return differences(lambda: gradient(closure()[0], params), params)


def gauss_newton(closure, params):
    def listed(outputs):
        return list(outputs) if isinstance(outputs, tuple) else [outputs]

    J = differences(lambda: flat(listed(closure()[1])), params)
    loss, outputs = closure()[:2]
    slopes = torch.autograd.grad(loss, listed(outputs), create_graph=True)
    rows = [
        flat(torch.autograd.grad(s, listed(outputs), retain_graph=True, materialize_grads=True))
        for slope in slopes
        for s in slope.flatten()
    ]
    return J.T @ torch.stack(rows) @ J
