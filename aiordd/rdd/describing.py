"""How an RDD shows its plan and lineage."""

from aiordd.rdd.base import Base, T_co


class Describing(Base[T_co]):
    def __repr__(self) -> str:
        return f"<RDD {self.name or self.node.ledger.origin}>"
