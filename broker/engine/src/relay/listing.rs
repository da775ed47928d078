//! Completes the list of queues, once the homes have answered.

use spanmq_api::{
    Destination,
    v1::{ListQueuesResponse, QueuePartition},
};
use spanmq_home::policy::Policy;

/// Gives each partitioned queue the partitions that no home has listed: those that have never been
/// used, and those whose home did not answer.
pub fn add_missing_partitions(policy: &Policy, listed: &mut ListQueuesResponse) {
    let ListQueuesResponse { queues, unreachable, lost, .. } = listed;
    for queue in queues.iter_mut().filter(|it| !it.partitions.is_empty()) {
        let Ok(whole) = queue.name.parse::<Destination>() else { continue };
        let limit = |of| Some(policy.settings(of).max_bytes).filter(|bytes| *bytes < u64::MAX);
        let (parts, mut homes) = (policy.parts_of(&whole), Vec::new());
        for ((name, home), index) in parts.iter().zip(0..) {
            let home = policy.name(*home).to_owned();
            if parts.len() > 1 && queue.partitions.iter().all(|it| it.name != name.as_str()) {
                queue.partitions.push(QueuePartition {
                    index,
                    name: name.to_string(),
                    home: home.clone(),
                    max_bytes: limit(name),
                    is_unknown: unreachable.contains(&home) || lost.contains(&home),
                    ..QueuePartition::default()
                });
            }
            if !homes.contains(&home) {
                homes.push(home);
            }
        }
        queue.partitions.sort_by_key(|it| it.index);
        (queue.home, queue.max_bytes) = (homes.join(","), limit(&whole));
    }
}
