"""The norm of queries and keys."""


def l2norm(x, eps=1e-6):
    wide = x.float()
    return (wide * (wide.square().sum(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)
