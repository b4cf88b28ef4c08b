//! The ebbpool command: a demo, a memory planner and a replayer of Spark scripts.
