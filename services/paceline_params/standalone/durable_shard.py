"""Keeps a standalone shard's tables and its folder in step, for its next process and its copies."""

from contextlib import nullcontext, suppress

from paceline.base.errors import JobError
from paceline.transport.call_runner import Answers
from paceline.transport.payloads import Allocator, Reply, private_buffer
from paceline.wire.codec import encode
from paceline.wire.messages import table_calls as calls
from paceline.wire.messages.calls import Call
from paceline_params.standalone.journal import Journal, changes_tables
from paceline_params.standalone.shard import StandaloneShard
from paceline_params.standalone.shutdown_state import ShutdownFolder, StoppedShard

_LEAST_JOURNAL_BYTES = 256 << 20


class DurableShard:
    def __init__(
        self, shard: StandaloneShard, folder: ShutdownFolder, member: str, *, keeps_journal: bool
    ) -> None:
        self.shard, self.folder, self.keeps_journal = shard, folder, keeps_journal
        self.written: StoppedShard | None = None
        """What its tables have grown from."""
        self.answers: Answers = {}
        """Each caller's last that changed a table, so that a repeat of that call changes nothing."""
        self._member = member
        self._journal: Journal | None = None

    @property
    def is_journal_long(self) -> bool:
        """Repeating it should take no longer than reading the tables twice."""
        if not (self._journal and self.written and self._journal.size > _LEAST_JOURNAL_BYTES):
            return False
        return self._journal.size > 2 * max((each.offset for each in self.written.file.extents), default=0)

    def needs_rewrite_after(self, call: Call) -> bool:
        """The journal has neither a load, nor which save the tables have grown from."""
        is_loaded = isinstance(call, calls.SwapTables) and call.commit
        is_saved = isinstance(call, calls.EndSave) and call.committed and call.mode != "delta"
        return self.keeps_journal and (is_loaded or is_saved or self.is_journal_long)

    def catch_up(self, stopped: StoppedShard) -> None:
        """With what another process has written."""
        if stopped != self.written:
            self.written = None
            self.folder.load(stopped, self.shard)
            self._use(stopped)
        for call, payload in self._journal.new_entries() if self._journal else ():
            # Only a table that can be created is in the journal. Any other call that fails did so before.
            with nullcontext() if isinstance(call, calls.CreateTable) else suppress(Exception):
                self._note(call, self.shard.serve(call, payload, private_buffer))

    def begin(self) -> None:
        """As the process that serves."""
        if self._journal and self.keeps_journal:
            self._journal.drop_the_rest()
        elif self.keeps_journal:
            self.write(self.answers)
        elif self.written:
            self.folder.delete()
            self.written = self._journal = None

    def serve(self, call: Call, payload: memoryview, allocate: Allocator) -> Reply:
        if not (self._journal and changes_tables(call)):
            return self.shard.serve(call, payload, allocate)
        if isinstance(call, calls.CreateTable):
            self.shard.entry_for(call.definition)
        try:
            self._journal.append(call, payload)
        except OSError as error:
            raise JobError(
                f"the call has changed nothing, since {self.folder.location} takes no more: {error}"
            ) from None
        self._note(call, reply := self.shard.serve(call, payload, allocate))
        return reply

    def write(self, answers: Answers) -> None:
        self._use(self.folder.write(self._member, self.shard, answers, has_journal=self.keeps_journal))

    def _use(self, stopped: StoppedShard) -> None:
        if self._journal:
            self._journal.close()
        self._journal = None
        self._journal, self.written, self.answers = (
            self.folder.journal_of(stopped),
            stopped,
            dict(stopped.answers),
        )

    def _note(self, call: Call, reply: Reply) -> None:
        if not isinstance(call, calls.PullSparse):
            self.answers[call.line] = call.serial, encode(reply[0]).hex()
