"""A torchrun script of random calls. `generated_calls.py FOLDER COUNT [gloo]` saves their results.

Every rank can make every rank's input, so it also works out what each result must be, to the bit.
With `gloo` it leaves that out, and the calls that gloo doesn't have.
"""

import random
import sys
import warnings
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

Op = dist.ReduceOp
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
BEYOND_GLOO = [torch.float8_e4m3fn, torch.float8_e5m2, torch.int16]
JOINS = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PREMUL_SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
# From nothing, through a letter's own bytes and one shared buffer, to several parts.
SHAPES = [(0,), (), (1,), (7,), (3, 5), (2, 3, 4), (5003,), (33, 2731), (400_001,)]


def tree(terms, join):
    if len(terms) == 1:
        return terms[0]
    half = 1 << ((len(terms) - 1).bit_length() - 1)
    left, right = tree(terms[:half], join), tree(terms[half:], join)
    is_float8 = left.itemsize == 1 and left.is_floating_point()
    return join(left.float(), right.float()).to(left.dtype) if is_float8 else join(left, right)


class Case:
    def __init__(self, seed, groups):
        self.seed, self.random = seed, random.Random(seed)
        choose = self.random.choice
        self.members, self.group = choose(groups)
        self.size, self.root = len(self.members), choose(self.members)
        self.form = FORMS[seed % len(FORMS)]
        self.dtype = choose([*FLOATS * 2, *INTEGERS, torch.bool, torch.complex64, *BEYOND_GLOO])
        self.shape = choose(SHAPES)
        self.is_async, self.is_strided = choose([True, False]), self.random.random() < 0.15
        if self.dtype.is_complex:
            self.op = "SUM"
        elif self.dtype == torch.bool:
            self.op = choose(["SUM", "MIN", "MAX", "BAND", "BOR"])
        elif self.dtype.is_floating_point:
            self.op = choose(["SUM", "SUM", "AVG", "PRODUCT", "MIN", "MAX", "PREMUL_SUM"])
        else:
            self.op = choose(["SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"])
        if self.op == "PREMUL_SUM" and self.dtype.itemsize == 1:
            self.op = "SUM"
        self.is_gloo_s = not (
            self.dtype in BEYOND_GLOO
            or self.dtype.is_complex
            or self.is_strided
            or self.shape == (0,)
            or self.op == "PREMUL_SUM"
            or self.form
            in (uneven_all_gather, uneven_reduce_scatter, all_to_all, all_to_all_in_place)
        )

    def __repr__(self):
        return (
            f"{self.seed}: {self.form.__name__} {self.op} {self.dtype} {self.shape} {self.members}"
        )

    @property
    def me(self):
        return self.members.index(dist.get_rank())

    @property
    def reduce_op(self):
        return dist._make_nccl_premul_sum(0.5) if self.op == "PREMUL_SUM" else getattr(Op, self.op)

    def values(self, member, part=0, shape=None):
        generator = torch.Generator().manual_seed(self.seed * 10_000 + member * 100 + part)
        shape = self.shape if shape is None else shape
        if self.dtype.is_floating_point or self.dtype.is_complex:
            wide = torch.complex64 if self.dtype.is_complex else torch.float64
            return torch.randn(shape, generator=generator, dtype=wide).to(self.dtype)
        return torch.randint(2 if self.dtype == torch.bool else 4, shape, generator=generator).to(
            self.dtype
        )

    def laid_out(self, tensor):
        if not self.is_strided:
            return tensor.clone()
        return torch.empty(*tensor.shape, 2, dtype=tensor.dtype)[..., 0].copy_(tensor)

    def own(self, part=0, shape=None):
        return self.laid_out(self.values(self.me, part, shape))

    def blank(self, shape=None):
        return self.own(99, shape)

    def everyone_s(self, part=0, shape=None):
        return [self.values(member, part, shape) for member in range(self.size)]

    def total(self, part=0, shape=None):
        terms = self.everyone_s(part, shape)
        total = tree([t * 0.5 for t in terms] if self.op == "PREMUL_SUM" else terms, JOINS[self.op])
        if self.op == "AVG":
            total = ((total.float() if total.itemsize == 1 else total) / self.size).to(self.dtype)
        return total

    def call(self, function, *arguments, **options):
        work = function(*arguments, group=self.group, async_op=self.is_async, **options)
        return [work] if self.is_async else []


# Each form gives its works, its outputs, and what those must be.


def all_reduce(c):
    x = c.own()
    return c.call(dist.all_reduce, x, c.reduce_op), [x], [c.total()]


def reduce(c):
    x, is_root = c.own(), c.root == dist.get_rank()
    if c.dtype.is_complex:
        return all_reduce(c)
    return c.call(dist.reduce, x, c.root, c.reduce_op), [x] * is_root, [c.total()] * is_root


def broadcast(c):
    x = c.own()
    return c.call(dist.broadcast, x, c.root), [x], [c.values(c.members.index(c.root))]


def all_gather(c):
    parts = [c.blank() for _ in c.members]
    return c.call(dist.all_gather, parts, c.own()), parts, c.everyone_s()


def uneven_all_gather(c):
    expected = [c.values(member, 0, (member, *c.shape)) for member in range(c.size)]
    parts = [c.blank(each.shape) for each in expected]
    return c.call(dist.all_gather, parts, c.laid_out(expected[c.me])), parts, expected


def all_gather_into_tensor(c):
    shape = (1, *c.shape)
    whole, expected = c.blank((c.size, *c.shape)), torch.cat(c.everyone_s(0, shape))
    return c.call(dist.all_gather_into_tensor, whole, c.own(0, shape)), [whole], [expected]


def reduce_scatter(c):
    x, parts = c.blank(), [c.own(part) for part in range(c.size)]
    return c.call(dist.reduce_scatter, x, parts, c.reduce_op), [x], [c.total(c.me)]


def uneven_reduce_scatter(c):
    x, parts = c.blank((c.me, *c.shape)), [c.own(i, (i, *c.shape)) for i in range(c.size)]
    return c.call(dist.reduce_scatter, x, parts, c.reduce_op), [x], [c.total(c.me, x.shape)]


def reduce_scatter_tensor(c):
    x, whole = c.blank((1, *c.shape)), c.own(0, (c.size, *c.shape))
    works = c.call(dist.reduce_scatter_tensor, x, whole, c.reduce_op)
    expected = [c.total(0, whole.shape)[c.me : c.me + 1], c.values(c.me, 0, whole.shape)]
    return works, [x, whole], expected


def gather(c):
    parts = [c.blank() for _ in c.members] if c.root == dist.get_rank() else None
    return c.call(dist.gather, c.own(), parts, c.root), parts or [], c.everyone_s() if parts else []


def scatter(c):
    x, parts = c.blank(), [c.own(i) for i in range(c.size)] if c.root == dist.get_rank() else None
    return c.call(dist.scatter, x, parts, c.root), [x], [c.values(c.members.index(c.root), c.me)]


def _dealt(c):
    rows = [[c.random.randrange(3) for _ in c.members] for _ in c.members]
    sent = [c.values(c.me, to, (rows[c.me][to], *c.shape)) for to in range(c.size)]
    return sent, [c.values(by, c.me, (rows[by][c.me], *c.shape)) for by in range(c.size)]


def all_to_all(c):
    sent, expected = _dealt(c)
    parts = [c.blank(each.shape) for each in expected]
    return c.call(dist.all_to_all, parts, list(map(c.laid_out, sent))), parts, expected


def all_to_all_single(c):
    sent, expected = _dealt(c)
    x, sizes = c.blank(torch.cat(expected).shape), [list(map(len, e)) for e in (expected, sent)]
    works = c.call(dist.all_to_all_single, x, c.laid_out(torch.cat(sent)), *sizes)
    return works, [x], [torch.cat(expected)]


def all_to_all_in_place(c):
    x = c.own(0, shape := (c.size, *c.shape))
    expected = torch.stack([each[c.me] for each in c.everyone_s(0, shape)])
    return c.call(dist.all_to_all_single, x, x), [x], [expected]


def ring(c):
    """Two letters each way, under tags, with the receives in the other order."""
    if c.size == 1:
        return all_reduce(c)
    ahead, behind = ((c.me + step) % c.size for step in (1, -1))
    parts = [c.blank(), c.blank()]
    calls = [dist.P2POp(dist.isend, c.own(tag), c.members[ahead], c.group, tag) for tag in (0, 1)]
    calls += [dist.P2POp(dist.irecv, parts[t], c.members[behind], c.group, t) for t in (1, 0)]
    return dist.batch_isend_irecv(calls), parts, [c.values(behind, tag) for tag in (0, 1)]


def from_any_source(c):
    if c.root != dist.get_rank():
        dist.send(c.own(), c.root, c.group, tag=c.seed)
        return [], [], []
    found = {dist.recv(x := c.blank(), None, c.group, c.seed): x for _ in range(c.size - 1)}
    others = sorted(set(c.members) - {c.root})
    return [], [found[each] for each in others], [c.values(c.members.index(e)) for e in others]


def objects(c):
    mine, everyone = (
        {"rank": c.me, "x": c.values(c.me).tolist()[:9] if c.shape else 1},
        c.members[:],
    )
    dist.all_gather_object(everyone, mine, c.group)
    dist.broadcast_object_list(first := [c.me, "text"], c.root, c.group)
    dist.scatter_object_list(dealt := [None], list(range(c.size)), c.root, c.group)
    is_root = c.root == dist.get_rank()
    dist.gather_object(c.me, gathered := c.members[:] if is_root else None, c.root, c.group)
    found = [*(each["rank"] for each in everyone), first[0], *dealt, *(gathered or [])]
    expected = [*range(c.size), c.members.index(c.root), c.me, *list(range(c.size)) * is_root]
    return [], [torch.tensor(found)], [torch.tensor(expected)]


def coalesced(c):
    parts = [c.own(0), c.own(1, (3,))]
    with dist._coalescing_manager(c.group, async_ops=True) as manager:
        for each in parts:
            dist.all_reduce(each, c.reduce_op, c.group)
    whole = [c.blank((2 * c.size,)), c.blank((3 * c.size,))]
    if c.dtype.is_complex:
        return [manager], parts, [c.total(0), c.total(1, (3,))]
    with dist._coalescing_manager(c.group):
        for i, each in enumerate(whole):
            dist.all_gather_into_tensor(each, c.own(i, (2 + i,)), c.group)
    gathered = [torch.cat(c.everyone_s(i, (2 + i,))) for i in range(2)]
    return [manager], parts + whole, [c.total(0), c.total(1, (3,)), *gathered]


def functional_forms(c):
    if c.op not in ("SUM", "AVG", "MIN", "MAX"):
        return all_reduce(c)
    op, shape = c.op.lower(), (c.size, *c.shape)
    own = partial(c.values, c.me, 0, shape)
    terms, total = c.everyone_s(0, shape), c.total(0, shape)
    out = c.values(0, 9, (c.size * c.size, *c.shape))
    operators, name = torch.ops._c10d_functional, c.group.group_name
    part, mine = c.values(0, 9, (1, *c.shape)), total[c.me : c.me + 1]
    pairs = [
        (functional.all_reduce(own(), op, c.group), total),
        *((each, total) for each in functional.all_reduce_coalesced([own(), own()], op, c.group)),
        (functional.all_gather_tensor(own(), 0, c.group), torch.cat(terms)),
        (operators.all_gather_into_tensor_out(own(), c.size, name, out=out), torch.cat(terms)),
        (functional.reduce_scatter_tensor(own(), op, 0, c.group), mine),
        (operators.reduce_scatter_tensor_out(own(), op, c.size, name, out=part), mine),
        (functional.broadcast(own(), 0, c.group), terms[0]),
        (
            functional.all_to_all_single(own(), None, None, c.group),
            torch.stack([each[c.me] for each in terms]),
        ),
    ]
    return [], [functional.wait_tensor(each) for each, _ in pairs], [each for _, each in pairs]


def functional_ring(c):
    if c.size == 1:
        return all_reduce(c)
    ahead, behind = ((c.me + step) % c.size for step in (1, -1))
    arguments = [ahead, behind], [0, 0], [c.values(c.me), c.values(0, 9)], c.group.group_name
    results = torch.ops._c10d_functional.batch_p2p_ops(["isend", "irecv"], *arguments)
    return [], [list(map(functional.wait_tensor, results))[1]], [c.values(behind)]


def sparse(c):
    def term(member):
        dense = torch.randn(9, 3, generator=torch.Generator().manual_seed(c.seed + member))
        return dense * (dense[:, :1] > 0.3)

    x = term(c.me).to_sparse(1)
    return c.call(dist.all_reduce, x), [x], [tree(list(map(term, range(c.size))), torch.add)]


def barrier(c):
    return c.call(dist.barrier), [], []


FORMS = [
    *(all_reduce, all_reduce, all_reduce, reduce, broadcast, gather, scatter, barrier, sparse),
    *(all_gather, uneven_all_gather, all_gather_into_tensor, all_to_all, all_to_all_single),
    *(reduce_scatter, uneven_reduce_scatter, reduce_scatter_tensor, ring, from_any_source),
    *(objects, coalesced, functional_forms, functional_ring, all_to_all_in_place),
]


def main(folder, count, is_gloo):
    warnings.simplefilter("ignore", FutureWarning)
    dist.init_process_group("gloo")
    everyone = list(range(dist.get_world_size()))
    subsets = [everyone[:2], everyone[1:], everyone[::2], everyone[-1:], everyone[1::2]]
    groups = [(everyone, dist.group.WORLD)] * 4 + [(e, dist.new_group(e)) for e in subsets]
    pending, saved = [], {}
    for case in (Case(seed, groups) for seed in range(count)):
        if dist.get_rank() in case.members and (case.is_gloo_s or not is_gloo):
            pending.append((case, *case.form(case)))
        # Several calls are under way at once, on the same group and on others.
        while pending and (case.seed % 3 == 0 or case.seed == count - 1):
            made, works, outputs, expected = pending.pop()
            for work in works:
                work.wait()
            outputs = [each.to_dense() for each in outputs]
            for found, wanted in zip(outputs, expected, strict=True):
                assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), made
                if not is_gloo:
                    torch.testing.assert_close(
                        found.to(torch.complex128),
                        wanted.to(torch.complex128),
                        rtol=0,
                        atol=0,
                        equal_nan=True,
                        msg=repr(made),
                    )
            if made.is_gloo_s:
                saved[repr(made)] = [each.flatten()[-3000:].clone() for each in outputs]
    assert is_gloo or not torch._C._distributed_c10d._get_work_registry_size()
    torch.save(saved, f"{folder}/{dist.get_rank()}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), "gloo" in sys.argv)
