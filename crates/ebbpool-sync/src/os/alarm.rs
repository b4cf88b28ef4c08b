use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{fmt, process, thread};

use crossbeam_channel::{Receiver, Sender};

use crate::{Mutex, contain};

/// When an alarm is due, and a serial number to tell equal times apart.
type Key = (Instant, u64);

/// Runs a callback on the process's one timer thread after a delay, unless dropped first.
#[must_use = "dropping an alarm cancels it"]
pub struct Alarm(Option<(&'static Timer, Key)>);

impl Alarm {
    /// Schedules `ring`, which must be brief. A delay too long for the clock never ends.
    pub fn set(delay: Duration, ring: impl FnOnce() + Send + 'static) -> Self {
        Self(Instant::now().checked_add(delay).map(|due| {
            let timer = Timer::of_this_process();
            (timer, timer.schedule(due, Box::new(ring)))
        }))
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        if let Some((timer, key)) = self.0 {
            let cancelled = timer.schedule.lock().alarms.remove(&key);
            drop(cancelled);
        }
    }
}

impl fmt::Debug for Alarm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Alarm").field(&self.0.map(|(_, (due, _))| due)).finish()
    }
}

struct Timer {
    process: u32,
    schedule: Mutex<Schedule>,
    /// Tells the thread that an alarm is due before it meant to wake.
    earlier: Sender<()>,
    /// A forked child has its parent's timer but not its thread, which may have held the lock. So
    /// the child leaves that timer alone, and puts its own here.
    after_fork: OnceLock<&'static Timer>,
}

#[derive(Default)]
struct Schedule {
    alarms: BTreeMap<Key, Box<dyn FnOnce() + Send>>,
    serial: u64,
    /// When the thread looks again. Most alarms are due after that and cancelled before it, so
    /// they never disturb the thread.
    next_look: Option<Instant>,
}

impl Timer {
    fn of_this_process() -> &'static Self {
        static FIRST: OnceLock<&Timer> = OnceLock::new();
        let mut timer = *FIRST.get_or_init(Self::start);
        while timer.after_fork.get().is_some() || timer.process != process::id() {
            timer = timer.after_fork.get_or_init(Self::start);
        }
        timer
    }

    fn start() -> &'static Self {
        let (earlier, interruptions) = crossbeam_channel::bounded(1);
        let (process, schedule, after_fork) = (process::id(), Mutex::default(), OnceLock::new());
        let timer = &*Box::leak(Box::new(Self { process, schedule, earlier, after_fork }));
        thread::Builder::new()
            .name("ebbpool-timer".into())
            .spawn(move || timer.run(&interruptions))
            .expect("the system refused to start the timer thread");
        timer
    }

    fn schedule(&self, due: Instant, ring: Box<dyn FnOnce() + Send>) -> Key {
        let mut schedule = self.schedule.lock();
        schedule.serial += 1;
        let key = (due, schedule.serial);
        schedule.alarms.insert(key, ring);
        if schedule.next_look.is_none_or(|look| due < look) {
            schedule.next_look = Some(due);
            // A full channel already holds an interruption.
            let _ = self.earlier.try_send(());
        }
        key
    }

    fn run(&self, interruptions: &Receiver<()>) {
        loop {
            let mut schedule = self.schedule.lock();
            let now = Instant::now();
            let later = schedule.alarms.split_off(&(now, u64::MAX));
            let due = std::mem::replace(&mut schedule.alarms, later);
            let first = schedule.alarms.keys().next().map(|&(due, _)| due);
            let planned = schedule.next_look.filter(|&look| look > now);
            let next_look = first.into_iter().chain(planned).min();
            schedule.next_look = next_look;
            drop(schedule);

            for ring in due.into_values() {
                contain(ring);
            }
            match next_look {
                Some(look) => drop(interruptions.recv_deadline(look)),
                None => drop(interruptions.recv()),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    #[test]
    fn an_earlier_alarm_interrupts_the_wait_for_a_later_one() {
        let (rang, heard) = channel();
        let late = rang.clone();
        let _late = Alarm::set(Duration::from_secs(3600), move || late.send("late").unwrap());
        let _soon = Alarm::set(Duration::from_millis(1), move || rang.send("soon").unwrap());
        assert_eq!(heard.recv(), Ok("soon"));
    }

    #[test]
    fn a_dropped_alarm_frees_its_callback_without_ringing() {
        for delay in [Duration::from_secs(3600), Duration::MAX] {
            let (rang, heard) = channel();
            drop(Alarm::set(delay, move || rang.send(()).unwrap()));
            assert!(heard.recv().is_err());
        }
    }

    #[test]
    fn the_timer_outlives_a_callback_that_panics() {
        let (rang, heard) = channel();
        let _first = Alarm::set(Duration::ZERO, || panic!("a faulty waker"));
        let _second = Alarm::set(Duration::from_millis(1), move || rang.send(()).unwrap());
        assert_eq!(heard.recv(), Ok(()));
    }
}
