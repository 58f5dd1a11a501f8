"""checks.json: the bits that a run expects of its members, and what its checks have found."""

from pydantic import BaseModel, Field

from paceline.checkpoint.json_file import Document
from paceline.wire.messages.admission import Arithmetic


class Disagreement(BaseModel):
    member: str
    host: str
    batch: int
    step: int
    back_to: int
    """The last step that holds none of its unchecked work."""
    generation: int


class ArithmeticChange(BaseModel):
    after_step: int
    differences: str


class Checks(Document):
    bits: dict[str, str] = Field(default_factory=dict)
    environments: dict[str, dict[str, str]] = Field(default_factory=dict)
    """By service, of the member whose bits these are."""
    arithmetic_changes: tuple[ArithmeticChange, ...] = ()
    disagreements: tuple[Disagreement, ...] = ()
    skipped_batches: tuple[int, ...] = ()
    """Under `train.skip_non_finite`."""

    def expected_of(self, service: str) -> Arithmetic:
        return Arithmetic(bits=self.bits, environment=self.environments.get(service, {}))

    def expecting(self, service: str, found: Arithmetic, *, replace: bool = False) -> "Checks":
        """With the bits and the environment that it lacks so far."""
        own = {service: found.environment}
        if replace:
            return self.model_copy(
                update={"bits": self.bits | found.bits, "environments": self.environments | own}
            )
        return self.model_copy(
            update={"bits": found.bits | self.bits, "environments": own | self.environments}
        )

    def is_void(self, step: int, generation: int) -> bool:
        """Whether a checkpoint may hold the work of a member that has computed wrongly."""
        return any(step > each.back_to and generation <= each.generation for each in self.disagreements)


class Parent(Document):
    """parent.json: where a run was forked from."""

    run: str
    step: int
