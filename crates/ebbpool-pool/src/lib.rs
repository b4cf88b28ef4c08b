//! The ledger of ebbpool: tasks, reservations, leases, waiting and spilling.
