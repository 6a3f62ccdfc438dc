"""Share a routine's tasks between the calling thread and those of XLA's pool that are free.

The caller takes tasks too, and waits only for those that a helper has begun. So a pool that is busy, as with parallel
chains, delays nothing. The offsets are those of `xla/ffi/api/c_api.h`.
"""

import ctypes
import os
import time

# Waking a thread takes about half as long as this, so each helper must be left this much work.
_LEAST_NANOSECONDS = 30_000
# A helper that takes this many times as long as the first task has lost its core, and is offered the caller's.
_PATIENCE = 8
# Offsets in bytes: of the interface and the context in XLA's call frame, and of two functions in the interface.
_FRAME_API = 16
_FRAME_CONTEXT = 24
_API_DESTROY_ERROR = 64
_API_SCHEDULE = 136

# The most threads that work on tasks at once, in all calls together.
CORES = ctypes.c_int64(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)

DECLARATION = "declare void @dynx_share(ptr, ptr, ptr, i64)"

_IN_TURN = """
define void @dynx_share(ptr %frame, ptr %routine, ptr %arguments, i64 %count) nounwind {
entry:
  br label %run
run:
  %task = phi i64 [0, %entry], [%next, %run]
  call void %routine(ptr %arguments, i64 %task)
  %next = add i64 %task, 1
  %more = icmp slt i64 %next, %count
  br i1 %more, label %run, label %end
end:
  ret void
}
"""

# A job is on the heap and counts its holders, since a helper may wake after the call has returned. It holds the
# caller's floating-point modes, so that a result does not depend on the thread that works it out.
_SHARED = """
%Modes = type [8 x i64]
; The next task, the number that are done, the holders, the number of tasks, the routine, its arguments and the modes.
%Job = type {{i64, i64, i64, i64, ptr, ptr, %Modes}}
@busy = internal global i64 0

declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare i32 @sched_yield()
declare i32 @clock_gettime(i32, ptr)
declare i32 @fegetenv(ptr)
declare i32 @fesetenv(ptr)

define internal i64 @nanoseconds() nounwind {{
  %time = alloca {{i64, i64}}
  call i32 @clock_gettime(i32 {clock}, ptr %time)
  %parts = load {{i64, i64}}, ptr %time
  %seconds = extractvalue {{i64, i64}} %parts, 0
  %rest = extractvalue {{i64, i64}} %parts, 1
  %whole = mul i64 %seconds, 1000000000
  %sum = add i64 %whole, %rest
  ret i64 %sum
}}

define internal void @take_tasks(ptr %job) nounwind {{
entry:
  %done.at = getelementptr %Job, ptr %job, i32 0, i32 1
  %count.at = getelementptr %Job, ptr %job, i32 0, i32 3
  %routine.at = getelementptr %Job, ptr %job, i32 0, i32 4
  %arguments.at = getelementptr %Job, ptr %job, i32 0, i32 5
  %count = load i64, ptr %count.at
  %routine = load ptr, ptr %routine.at
  %arguments = load ptr, ptr %arguments.at
  br label %claim
claim:
  %own = phi i64 [0, %entry], [%one_more, %run]
  %task = atomicrmw add ptr %job, i64 1 seq_cst
  %exists = icmp slt i64 %task, %count
  br i1 %exists, label %run, label %end
run:
  call void %routine(ptr %arguments, i64 %task)
  %one_more = add i64 %own, 1
  br label %claim
end:
  atomicrmw add ptr %done.at, i64 %own seq_cst
  ret void
}}

define internal void @release(ptr %job) nounwind {{
  %holders.at = getelementptr %Job, ptr %job, i32 0, i32 2
  %holders = atomicrmw sub ptr %holders.at, i64 1 seq_cst
  %is_last = icmp eq i64 %holders, 1
  %garbage = select i1 %is_last, ptr %job, ptr null
  call void @free(ptr %garbage)
  atomicrmw sub ptr @busy, i64 1 seq_cst
  ret void
}}

define internal void @help(ptr %job) nounwind {{
  %own_modes = alloca %Modes, align 16
  %modes.at = getelementptr %Job, ptr %job, i32 0, i32 6
  call i32 @fegetenv(ptr %own_modes)
  call i32 @fesetenv(ptr %modes.at)
  call void @take_tasks(ptr %job)
  call i32 @fesetenv(ptr %own_modes)
  call void @release(ptr %job)
  ret void
}}

define internal void @ask_for_help(ptr %frame, ptr %job) nounwind {{
entry:
  %request = alloca {{i64, ptr, ptr, ptr, ptr}}
  %holders.at = getelementptr %Job, ptr %job, i32 0, i32 2
  atomicrmw add ptr %holders.at, i64 1 seq_cst
  atomicrmw add ptr @busy, i64 1 seq_cst
  %api.at = getelementptr i8, ptr %frame, i64 {api}
  %api = load ptr, ptr %api.at
  %context.at = getelementptr i8, ptr %frame, i64 {context}
  %context = load ptr, ptr %context.at
  %partial = insertvalue {{i64, ptr, ptr, ptr, ptr}} {{i64 40, ptr null, ptr null, ptr @help, ptr null}}, ptr %job, 4
  %complete = insertvalue {{i64, ptr, ptr, ptr, ptr}} %partial, ptr %context, 2
  store {{i64, ptr, ptr, ptr, ptr}} %complete, ptr %request
  %schedule.at = getelementptr i8, ptr %api, i64 {schedule}
  %schedule = load ptr, ptr %schedule.at
  %error = call ptr %schedule(ptr %request)
  %is_scheduled = icmp eq ptr %error, null
  br i1 %is_scheduled, label %end, label %no_pool
no_pool:
  %disposal = insertvalue {{i64, ptr, ptr}} {{i64 24, ptr null, ptr null}}, ptr %error, 2
  store {{i64, ptr, ptr}} %disposal, ptr %request
  %destroy.at = getelementptr i8, ptr %api, i64 {destroy}
  %destroy = load ptr, ptr %destroy.at
  call void %destroy(ptr %request)
  call void @release(ptr %job)
  br label %end
end:
  ret void
}}

define void @dynx_share(ptr %frame, ptr %routine, ptr %arguments, i64 %count) nounwind {{
entry:
  atomicrmw add ptr @busy, i64 1 seq_cst
  ; The first task's time tells how much work the others are.
  %start = call i64 @nanoseconds()
  call void %routine(ptr %arguments, i64 0)
  %stop = call i64 @nanoseconds()
  %each = sub i64 %stop, %start
  %others = sub i64 %count, 1
  %work = mul i64 %each, %others
  %job = call ptr @calloc(i64 1, i64 ptrtoint (ptr getelementptr (%Job, ptr null, i32 1) to i64))
  %counted = insertvalue %Job {{i64 1, i64 1, i64 1, i64 0, ptr null, ptr null, %Modes zeroinitializer}}, i64 %count, 3
  %named = insertvalue %Job %counted, ptr %routine, 4
  %complete = insertvalue %Job %named, ptr %arguments, 5
  store %Job %complete, ptr %job
  %done.at = getelementptr %Job, ptr %job, i32 0, i32 1
  %modes.at = getelementptr %Job, ptr %job, i32 0, i32 6
  %cores = load i64, ptr inttoptr (i64 {cores} to ptr)
  br label %weigh
weigh:
  %threads = phi i64 [1, %entry], [%more_threads, %ask]
  %more_threads = add i64 %threads, 1
  %least_work = mul i64 %more_threads, {least}
  %is_long = icmp sge i64 %work, %least_work
  %has_task = icmp slt i64 %threads, %others
  %busy = load atomic i64, ptr @busy seq_cst, align 8
  %has_core = icmp slt i64 %busy, %cores
  %would_pay = and i1 %is_long, %has_task
  %pays = and i1 %would_pay, %has_core
  br i1 %pays, label %before_asking, label %take
before_asking:
  %is_first = icmp eq i64 %threads, 1
  br i1 %is_first, label %note_modes, label %ask
note_modes:
  call i32 @fegetenv(ptr %modes.at)
  br label %ask
ask:
  call void @ask_for_help(ptr %frame, ptr %job)
  br label %weigh
take:
  call void @take_tasks(ptr %job)
  %idle_from = call i64 @nanoseconds()
  %patience = mul i64 %each, {patience}
  br label %wait
wait:
  %done = load atomic i64, ptr %done.at seq_cst, align 8
  %is_done = icmp eq i64 %done, %count
  br i1 %is_done, label %end, label %look
look:
  %now = call i64 @nanoseconds()
  %waited = sub i64 %now, %idle_from
  %is_late = icmp sgt i64 %waited, %patience
  br i1 %is_late, label %yield, label %wait
yield:
  call i32 @sched_yield()
  br label %wait
end:
  call void @release(ptr %job)
  ret void
}}
"""


def module() -> str:
    """The LLVM text of `dynx_share(frame, routine, arguments, count)`, which runs `routine(arguments, task)`."""
    if not hasattr(os, "sched_yield"):
        return _IN_TURN
    return _SHARED.format(
        clock=time.CLOCK_MONOTONIC,
        api=_FRAME_API,
        context=_FRAME_CONTEXT,
        schedule=_API_SCHEDULE,
        destroy=_API_DESTROY_ERROR,
        cores=ctypes.addressof(CORES),
        patience=_PATIENCE,
        least=_LEAST_NANOSECONDS,
    )
