"""What an agent does for each request of `protocol/rpc.py`."""

from __future__ import annotations

import logging
import os
import socket
import threading
from dataclasses import replace
from typing import NoReturn

from gpupool.node.head import readers
from gpupool.node.head.adoption import Adoption
from gpupool.node.head.archive import Archive
from gpupool.node.head.data_check import room_of
from gpupool.node.head.head import Head
from gpupool.node.host.access import set_host_key, set_logins
from gpupool.node.host.worker import FRESH_SECONDS
from gpupool.node.job.plan import PROGRAM
from gpupool.node.server import Server
from gpupool.node.storage.remote_store import serve_store
from gpupool.node.tunnel import pass_tunnel_on, serve_tunnel
from gpupool.protocol import parts, rpc, sharing, stored, terminals
from gpupool.protocol.access import SHARED_STACK, AccessSet, KeepStack, SetAccess
from gpupool.protocol.events import EventKind
from gpupool.protocol.failures import Failure, FailureKind, Refused
from gpupool.protocol.nodes import MemberStatus, NodeFacts
from gpupool.protocol.transfer import send_files
from gpupool.protocol.wire import LAUNCH_PROTOCOL, Empty, Link, Message
from gpupool.util.files import write_whole

log = logging.getLogger(__name__)

# What keeps the head of an earlier release, which does not name itself in its pings, from sending jobs here.
_TOO_NEW = Failure(FailureKind.NODE, "runs a newer gpupool than its head")


class Handlers:
    """Answers requests. Each runs in the thread of its own connection."""

    def __init__(self, head: Head, archive: Archive, server: Server, quit_agent: threading.Event) -> None:
        self._head = head
        self._worker = head.worker
        self._jobs = head.jobs
        self._archive = archive
        self.adoption = Adoption(archive)
        self._server = server
        self._quit = quit_agent
        self._keep_disk = head.worker.root / "keep"
        self._configuring = threading.Lock()

    def answer(self, link: Link, request: Message) -> Message:
        """Do what a request asks, and return the last message of its conversation."""
        head, worker, jobs = self._head, self._worker, self._jobs
        match request:
            # The node itself.
            case rpc.Ping():
                return self._pong(request)
            case rpc.Hello():
                return self._hello(request)
            case rpc.GetLimits(in_use):
                if in_use:
                    worker.lifetime.renew()
                return worker.lifetime.status()
            case rpc.SetLimits():
                worker.lifetime.change(request)
                return worker.lifetime.status()
            case rpc.SurveyNode():
                return rpc.OccupiedSlots({worker.name: worker.occupied_slots(FRESH_SECONDS)})
            case rpc.Undrain(symptom):
                if any(fault.name == symptom for fault in worker.health.faults):
                    worker.undrain()
            case rpc.CanReach(host, port):
                return rpc.YesOrNo(_can_reach(host, port))
            case rpc.MakeFolder(path):
                worker.stores.path_of(stored.Place(path)).mkdir(parents=True, exist_ok=True)
            case rpc.OpenTunnel():
                self._open_tunnel(link, request)
            case rpc.SetClosed(closed):
                self._set_closed(closed)
            case rpc.SaveNow(is_last):
                return rpc.YesOrNo(not (is_last and worker.parts) and self._save_now())
            case rpc.EndNode():
                worker.lifetime.end("its stack was being removed")
                threading.Timer(0.05, self._quit.set).start()
            case SetAccess():
                return self._set_access(request)
            case KeepStack(text):
                write_whole(worker.root / SHARED_STACK, [text.encode()], durable=True)
            case rpc.GetEvents(subject, last):
                return rpc.EventList(head.events.read(subject, last))

            # As a head.
            case rpc.UpdateMembers(keep_only, add):
                if not head.scaler:
                    head.members.update(worker.name, keep_only, add)
                return self._member_list()
            case rpc.GetAllocations() if head.scaler:
                return rpc.AllocationList(head.scaler.statuses(), head.scaler.problem, head.refusal)
            case rpc.SurveyPool():
                return rpc.OccupiedSlots(head.members.survey())
            case rpc.ListActive():
                return rpc.JobIds(list(jobs.active))
            case rpc.FailStranded():
                return rpc.JobIds(head.fail_stranded())
            case rpc.AdoptJobs(absent):
                self.adoption.on_request(absent)
            case rpc.Submit():
                return rpc.Accepted(head.submit(link, request))
            case rpc.Follow():
                return readers.follow(head, link, request)
            case rpc.Cancel(job):
                head.withdraw(job)
            case rpc.DumpJob(job):
                return rpc.JobDump(head.runs.dump(job))
            case terminals.Attend(job):
                worker.lifetime.renew()
                head.runs.attend(job)
            case terminals.OpenTerminal():
                head.runs.open_terminal(link, request)
            case rpc.GetNodeRecords(job):
                self.adoption.wait_for_queue()
                return readers.node_records(head, job)
            case rpc.GetPoolRecords(job):
                self.adoption.wait_for_queue()
                return self._pool_records(job)
            case rpc.GetFiles(job, name):
                return readers.send_job_files(jobs, link, job, name)
            case rpc.GetCode(digests):
                send_files(link, worker.snapshots.blobs, digests)
                return rpc.FilesSent()
            case stored.GetOutput(job):
                return readers.job_output(head, job)
            case rpc.MarkFetched(job, what):
                jobs.mark_fetched(job, what)

            # As a worker.
            case parts.RunPart():
                return worker.run_part(link, request)
            case parts.OrderPart(token, order):
                worker.order_part(token, order)
            case parts.StartSpare():
                return worker.start_spare(request)
            case parts.DumpPart(token, keep):
                return worker.dump_part(token, keep)
            case terminals.OpenPartTerminal(token, name):
                serve_tunnel(link, worker.connect_terminal(token, name))
            case rpc.GetRoom(folders):
                return room_of(worker, folders)
            case sharing.ShareRequest():
                return worker.sharing.answer(link, request)
            case stored.ListStored() | stored.GetStored() | stored.PutStored() | stored.DeleteStored():
                return serve_store(link, request, worker.stores.open(request.place))
            case rpc.KeepCopies(records):
                jobs.keep_copies(records)
            case rpc.ListKeptParts(job):
                # In this order, since a launched node's part moves from there to here.
                is_coming = bool(head.scaler and head.scaler.allocator.has_part_of(job))
                kept = worker.kept.describe(job)
                return replace(kept, running=kept.running or is_coming)
            case rpc.GetKeptFiles(job, part):
                return worker.kept.send(link, job, part)
            case rpc.MarkKeptFetched(job):
                worker.kept.mark_fetched(job)
            case _:
                raise TypeError(f"{type(request).__name__} has no handler")
        return Empty()

    def _open_tunnel(self, link: Link, request: rpc.OpenTunnel) -> NoReturn:
        if request.node == self._worker.name:
            serve_tunnel(link, socket.create_connection(("localhost", request.port)))
        if member := self._head.members.get(request.node):
            pass_tunnel_on(link, member.connect, request)
        raise Refused(f"has no node {request.node} now")

    def save_everything(self) -> bool:
        """Save all that is due. Returns whether nothing would be lost with this node's disk."""
        return self._archive.sync() and not (self._keep_disk.exists() and self._holds_results())

    def _save_now(self) -> bool:
        if not self._archive.is_enabled and self._holds_results():
            self._keep_disk.touch()
        scaler = self._head.scaler
        return self.save_everything() and (not scaler or scaler.allocator.save_nodes())

    def _holds_results(self) -> bool:
        known = self._jobs.known()
        unfetched = any(record.unfetched or not record.ended for record in known.own)
        kept = any(not folder.fetched.exists() for folder in self._worker.kept.folders())
        return unfetched or kept or bool(known.corrupt)

    def _hello(self, hello: rpc.Hello) -> NodeFacts | rpc.Upgrading:
        worker, settings = self._worker, hello.settings
        is_idle = not (worker.parts or self._jobs.active or self._server.conversations > 1)
        if is_idle and hello.program not in (None, os.path.basename(PROGRAM)):
            log.info("Making way for the agent of the client's release.")
            self._quit.set()
            return rpc.Upgrading(leaving_for_upgrade=True)
        with self._configuring:
            if is_new := not worker.is_configured:
                self._head.events.add(EventKind.AGENT_STARTED, settings.name, "for the first time")
            worker.configure(settings)
            self._server.listen_to_peers(worker.settings)
            if not settings.is_cloud_node:
                worker.lifetime.arm(settings.lifetime, settings.idle_seconds, hello.revive)
            worker.leaving = worker.lifetime.leaving
            self._head.sync_state()
            self._head.configure()
            self.adoption.on_configured()
        if hello.revive:
            self._set_closed(False)
            worker.lifetime.renew()
            worker.undrain()
        elif is_new:
            worker.check_health()
        return replace(worker.facts(self._server.port), members=self._sound_members())

    def _set_access(self, request: SetAccess) -> AccessSet:
        worker, scaler = self._worker, self._head.scaler
        with self._configuring:
            still_let_in = set_logins(worker.root, request.logins, worker.settings.is_cloud_node)
            # While this node still has the link key that they know.
            if scaler:
                scaler.allocator.pass_on(request)
            worker.change_link_key(request.link_key)
            self._server.listen_to_peers(worker.settings)
            if request.host_key:
                set_host_key(request.host_key[0])
        return AccessSet(still_let_in)

    def _set_closed(self, closed: bool) -> None:
        self._worker.set_closed(closed)
        self._head.sync_state()
        if itself := self._head.members.get(self._worker.name):
            itself.ping(self._worker.lifetime)

    def _pong(self, ping: rpc.Ping) -> rpc.Pong:
        worker = self._worker
        if not worker.is_configured or ping.name != worker.name:
            raise Refused("another node answers there")
        if worker.is_stopping:
            raise Refused("its agent is stopping")
        worker.lifetime.renew(ping.idle_for)
        if worker.settings.launched_by:
            worker.lifetime.note_ping()
        return rpc.Pong(
            idle_for=worker.lifetime.idle_for,
            leaving=worker.leaving if ping.sender else _TOO_NEW,
            launch_protocol=LAUNCH_PROTOCOL,
            closed=worker.is_closed,
            unfit=worker.unfit,
            gpu_notes=worker.health.notes(worker.share.devices) or None,
            is_a_head=bool(self._jobs.active),
            occupied=worker.occupied_slots(),
        )

    def _member_list(self) -> rpc.MemberList:
        members = list(self._head.members)
        others = [member for member in members if member.name != self._worker.name and member.is_reachable]
        return rpc.MemberList([member.status for member in members], [each.name for each in others if each.is_a_head])

    def _sound_members(self) -> list[MemberStatus] | None:
        listed = self._member_list()
        is_checked = all(member.checked.is_set() for member in self._head.members)
        is_sound = is_checked and not (listed.other_heads or any(member.unavailable for member in listed.members))
        return listed.members if is_sound else None

    def _pool_records(self, job: str | None) -> rpc.RecordList:
        records = readers.gather_records(self._head, job)
        members = {self._worker.name, *(member.name for member in self._head.members)}
        answered = members - set(records.silent)
        return replace(records, unasked=sorted(self._server.live_heads() - answered))


def _can_reach(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=3).close()
    except OSError as error:
        log.info("Cannot reach %s:%d: %s", host, port, error)
        return False
    return True
