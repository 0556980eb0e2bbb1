//! `doctor`: the checks of `node.doctor`, and whether the controller can be reached from here.

use std::process::ExitCode;

use super::identity::{Enrollment, Stored};
use super::settings::Settings;
use crate::base::text::with_causes;
use crate::catalog::diagnosis::{CheckStatus, Diagnosis};
use crate::handlers::diagnosis::{Finding, check, examine};
use crate::protocol::{Because, Code, dial};

pub async fn command(settings: &Settings, json: bool) -> anyhow::Result<ExitCode> {
    let remedy =
        "enroll with the command that `gpuaas tokens create` prints, and let this host dial that port";
    let mut checks =
        vec![check("agent", "controller", controller(settings).await, CheckStatus::Problem, remedy)];
    checks.extend(examine(&settings.policy(), &settings.state_dir).await);
    let diagnosis = Diagnosis::from(checks);
    println!("{}", if json { serde_json::to_string(&diagnosis)? } else { render(&diagnosis) });
    Ok(if diagnosis.ok { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Opens no link, which would take the place of the running agent's.
async fn controller(settings: &Settings) -> Finding {
    let enrollment = Enrollment::load(&settings.state_dir)
        .map_err(|error| Code::HostError.with(with_causes(error.as_ref())))?;
    let enrollment = enrollment.ok_or_else(|| Code::NotFound.with("this host is not enrolled"))?;
    let address = settings.controller.as_ref().unwrap_or(&enrollment.controller);
    dial::dial(address, enrollment.ca_sha256, None)
        .await
        .map_err(|error| Code::HostError.with(with_causes(&error)))?;
    let expires = enrollment.credential.validity().cannot("read the certificate")?.expires;
    Ok(format!("{address} answers; the certificate of {} lasts until {expires}", enrollment.node_name))
}

fn render(diagnosis: &Diagnosis) -> String {
    let lines = diagnosis.checks.iter().map(|check| {
        let status = match check.status {
            CheckStatus::Ok => "ok",
            CheckStatus::Warning => "warning",
            CheckStatus::Problem => "PROBLEM",
        };
        let remedy = check.remedy.as_ref().map(|remedy| format!("\n{:20}→ {remedy}", "")).unwrap_or_default();
        format!("{status:<8} {:<10} {}: {}{remedy}", check.family, check.name, check.detail)
    });
    lines.collect::<Vec<_>>().join("\n")
}
