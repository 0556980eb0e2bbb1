//! Which accepted tasks may start. No I/O happens here.

use std::collections::HashSet;

use crate::catalog::Resource;

pub const SLOTS: usize = 16;

struct Entry {
    task_id: String,
    resources: Vec<Resource>,
    /// Needs no slot.
    urgent: bool,
    running: bool,
}

/// Holds the unfinished tasks in the order submitted.
#[derive(Default)]
pub struct Scheduler {
    entries: Vec<Entry>,
}

impl Scheduler {
    pub fn add(&mut self, task_id: String, resources: Vec<Resource>, urgent: bool) {
        self.entries.push(Entry { task_id, resources, urgent, running: false });
        if urgent {
            self.hurry_what_the_last_waits_for();
        }
    }

    /// Otherwise an urgent task would wait for a slot after all, behind one that does.
    fn hurry_what_the_last_waits_for(&mut self) {
        let mut wanted = Claims::default();
        for (age, Entry { resources, urgent, .. }) in self.entries.iter_mut().rev().enumerate() {
            if age == 0 || wanted.overlap(resources) {
                *urgent = true;
                wanted.add(resources);
            }
        }
    }

    pub fn remove(&mut self, task_id: &str) {
        self.entries.retain(|entry| entry.task_id != task_id);
    }

    /// Lets a waiting task start out of turn, for one that will only report that it was cancelled.
    pub fn release(&mut self, task_id: &str) {
        if let Some(entry) = self.entries.iter_mut().find(|entry| entry.task_id == task_id && !entry.running)
        {
            (entry.resources, entry.urgent) = (Vec::new(), true);
        }
    }

    /// The tasks to start now, which from here on count as running.
    pub fn start(&mut self) -> Vec<String> {
        let mut free = SLOTS.saturating_sub(self.entries.iter().filter(|entry| entry.running).count());
        let (mut earlier, mut started) = (Claims::default(), Vec::new());
        for Entry { task_id, resources, urgent, running } in &mut self.entries {
            if !*running && (*urgent || free > 0) && !earlier.overlap(resources) {
                *running = true;
                free = free.saturating_sub(1);
                started.push(task_id.clone());
            }
            earlier.add(resources);
        }
        started
    }
}

#[derive(Default)]
struct Claims<'a> {
    paths: HashSet<&'a str>,
    ancestors: HashSet<&'a str>,
}

impl<'a> Claims<'a> {
    fn add(&mut self, resources: &'a [Resource]) {
        self.paths.extend(resources.iter().map(Resource::as_str));
        self.ancestors.extend(resources.iter().flat_map(Resource::ancestors));
    }

    fn overlap(&self, resources: &[Resource]) -> bool {
        resources.iter().any(|resource| {
            let path = resource.as_str();
            self.ancestors.contains(path)
                || resource.ancestors().chain([path]).any(|path| self.paths.contains(path))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn user(name: &str) -> Vec<Resource> {
        vec![Resource::one("user", name)]
    }

    #[test]
    fn overlapping_tasks_keep_their_order_and_others_pass() {
        let mut scheduler = Scheduler::default();
        let tasks =
            [("a1", user("a")), ("a2", user("a")), ("b", user("b")), ("all", vec![Resource::every("user")])];
        for (id, resources) in tasks.into_iter().chain([("c", user("c")), ("free", Vec::new())]) {
            scheduler.add(id.into(), resources, false);
        }
        assert_eq!(scheduler.start(), ["a1", "b", "free"]);
        for (finished, next) in [("a1", &["a2"][..]), ("a2", &[]), ("b", &["all"]), ("all", &["c"])] {
            scheduler.remove(finished);
            assert_eq!(scheduler.start(), next);
        }
    }

    #[test]
    fn a_revocation_waits_for_no_slot_even_behind_a_task_that_would() {
        let mut scheduler = Scheduler::default();
        (0..=SLOTS).for_each(|n| scheduler.add(n.to_string(), Vec::new(), false));
        scheduler.add("grant".into(), user("a"), false);
        assert_eq!(scheduler.start().len(), SLOTS);

        scheduler.add("revoke".into(), user("a"), true);
        assert_eq!(scheduler.start(), ["grant"]);
        scheduler.remove("grant");
        assert_eq!(scheduler.start(), ["revoke"]);
    }
}
