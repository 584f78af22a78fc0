package main

// waitMutants are the faults of queues.
var waitMutants = []mutant{
	{
		"directory-past-queues", "shard_rebuild.go",
		" && !hasQueues {", " {",
		[]check{queueParking},
	},
	{
		"directory-misses-queue", "shard_rebuild.go",
		" && (s.queues.Load() != 0) == hasQueues", "",
		[]check{queueParking},
	},
	{
		"fast-path-past-queues", "lookup.go",
		" || tb.backlog(tag).units != 0", "",
		[]check{queueParking},
	},
	{
		"queue-stays-counted", "wait_queue.go",
		"q.setCounted(false)", "",
		stress("Waiters"),
	},
	{
		"waiter-ignores-swap", "wait_queue.go",
		"if all {", "if all || true {",
		stress("Waiters"),
	},
	{
		"reserve-past-waiters", "reserve.go",
		"l.queues.lockIfAny(tag); q != nil {", "l.queues.find(tag); false {",
		[]check{behaviour("WaitersAndReservationsKeepOneOrder")},
	},
	{
		"refund-wakes-nobody", "adjust.go",
		"tx.a.markFreed(tx.at)\n\ttx.tb.waiters.notify(tx.tag)", "tx.a.markFreed(tx.at)",
		[]check{behaviour("WaitIsShortenedByARefund")},
	},
}

var queueParking = check{name: "parking", dir: ".", tests: "^TestParkedRebuildFollowsQueues", verdict: parking.verdict}
