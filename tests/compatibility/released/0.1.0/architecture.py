from stagec.ir.op import Composite
from stagec.ir.rules import float_dtype


class Softsign(Composite):
    """`x / (knee + |x|)`."""

    mnemonic = "softsign"
    knee: float  # Fields are the op's attributes.

    def infer(self, rules, x):
        float_dtype(x)
        return x

    def decompose(self, x):
        return x / (x.map("abs") + self.knee)
