//! The Python bindings, and nothing else. `_core.pyi` has their types.

use pyo3::pymodule;

#[pymodule]
mod _core {
    use std::{ffi::CString, process};

    use pyo3::{
        exceptions::{PyOSError, PyValueError},
        prelude::*,
    };
    use vramscope_judge::{Pressure, set_verdict, weigh};
    use vramscope_monitor::{Driver, Holding, allocator};
    use vramscope_render::text;
    use vramscope_report::{Bytes, Report};

    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const version: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    const SCHEMA: u32 = vramscope_report::SCHEMA;

    /// Whether the driver lists this process on a card; and its bytes there, or else the whole card's.
    #[pyfunction]
    fn holding(python: Python, uuid: &str) -> PyResult<(bool, u64)> {
        match python.detach(|| Driver::shared()?.holding(uuid, process::id())) {
            Ok(Holding::Own(used)) => Ok((true, used.0)),
            Ok(Holding::Hidden { card_used }) => Ok((false, card_used.0)),
            Err(error) => Err(PyOSError::new_err(error.to_string())),
        }
    }

    #[pyfunction]
    fn hook_allocator(library: &str) -> PyResult<()> {
        Ok(allocator::hook(&CString::new(library)?)?)
    }

    #[pyfunction]
    fn take_allocator_peaks() -> Vec<(usize, u64, u64)> {
        allocator::take_peaks()
    }

    #[pyclass(frozen)]
    struct Sampler(vramscope_monitor::Sampler);

    #[pymethods]
    impl Sampler {
        #[new]
        fn new() -> PyResult<Self> {
            Ok(Self(vramscope_monitor::Sampler::start()?))
        }

        fn take_resident_peak(&self) -> PyResult<u64> {
            Ok(self.0.take_resident_peak()?.0)
        }

        fn watch_card(&self, uuid: String) {
            self.0.watch_card(uuid);
        }

        fn card_peak(&self, uuid: &str) -> Option<u64> {
            self.0.card_peak(uuid).map(|peak| peak.0)
        }

        fn stop(&self, python: Python) {
            python.detach(|| self.0.stop());
        }
    }

    #[pyfunction]
    fn render(report: &str, format: &str) -> PyResult<String> {
        let report: Report =
            serde_json::from_str(report).map_err(|error| PyValueError::new_err(error.to_string()))?;
        match format {
            "txt" => Ok(vramscope_render::terminal(&report, false)),
            "json" => Ok(vramscope_render::json(&report)),
            "csv" => Ok(vramscope_render::csv(&report)),
            "html" => Ok(vramscope_render::html(&report)),
            "md" => Ok(vramscope_render::markdown(&report)),
            _ => Err(PyValueError::new_err(format!(
                "there is no format {format:?}. Use .json, .txt, .csv, .md or .html"
            ))),
        }
    }

    /// Gives a run its verdict, and the caveats of some pairs of a fact and a line. All three are JSON.
    #[pyfunction]
    fn judge(
        run: &str,
        facts: &str,
        ran_out: bool,
        caught_error: bool,
        cache_freed: bool,
    ) -> PyResult<String> {
        let invalid = |error: serde_json::Error| PyValueError::new_err(error.to_string());
        let mut run = serde_json::from_str(run).map_err(invalid)?;
        weigh(&serde_json::from_str::<Vec<_>>(facts).map_err(invalid)?, &mut run, ran_out);
        set_verdict(&mut run, Pressure { ran_out, caught_error, cache_freed });
        serde_json::to_string(&run).map_err(invalid)
    }

    #[pyfunction]
    fn columns(alignment: &str, rows: Vec<Vec<String>>) -> String {
        text::columns(alignment, rows.iter().map(|row| row.iter().map(|cell| text::plain(cell)).collect()))
    }

    #[pyfunction]
    fn format_count(count: u64) -> String {
        text::count(count)
    }

    #[pyfunction]
    fn format_bytes(size: u64) -> String {
        Bytes(size).to_string()
    }
}
