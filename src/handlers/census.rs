//! Questions that span the families. It only reads the host, and is the one module that may ask them all.

use super::{Context, workloads};
use crate::base::text::count;
use crate::host::systemd::Systemd;
use crate::host::{gpu, processes};
use crate::protocol::Failure;
use crate::state::gpus::Pool;
use crate::state::records::{ManagedService, ManagedUser, service_unit};

/// What a reboot would interrupt, and a drain waits for.
pub async fn tenant_work(cx: &Context) -> Result<Vec<String>, Failure> {
    // These first: one that ends while the rest is read has by then left its work for us to find.
    let arriving = cx.node.arriving.borrow().clone();
    let mut work: Vec<_> =
        arriving.iter().filter_map(|task| Some(format!("a running {} task", task.upgrade()?))).collect();
    for user in cx.state().all::<ManagedUser>()? {
        let running = processes::of_user(user.uid).len();
        work.extend((running > 0).then(|| format!("{} of user {}", count(running, "process"), user.name)));
    }
    for service in cx.state().all::<ManagedService>()? {
        let live = Systemd::connect().await?.state(&service_unit(&service.name)).await?.is_live();
        work.extend(live.then(|| format!("service {}", service.name)));
    }
    work.extend(workloads::running(cx.state()).await?);
    Ok(work)
}

/// The GPUs as they are now, held only by what still exists.
pub async fn gpus(cx: &Context) -> Result<Pool, Failure> {
    workloads::reconcile(cx.state()).await?;
    let pool = cx.state().gpu_pool(&gpu::survey().await?)?;
    cx.state().atomically(|| cx.state().remember_gpus(&pool))?;
    Ok(pool)
}
