from .calibration.acquisition.plan import CalibrationPlan as CalibrationPlan
from .calibration.calibrate import calibrate as calibrate, fit_noise as fit_noise
from .calibration.calibrate_file import calibrate_file as calibrate_file
from .calibration.cells.characterise import (
    characterise_cells as characterise_cells,
    characterise_files as characterise_files,
)
from .calibration.channels.stack_file import calibrate_frames as calibrate_frames
from .calibration.multiplier.result import calibrate_multiplier as calibrate_multiplier
from .calibration.recording_twin.result import calibrate_recording as calibrate_recording
from .calibration.recordings.analysis import analyze_recording as analyze_recording
from .calibration.recordings.node_noise import measure_noise as measure_noise
from .calibration.results.drift import compare_calibrations as compare_calibrations
from .core.errors import (
    DivergenceError as DivergenceError,
    HwnoiseError as HwnoiseError,
    InputError as InputError,
    InstrumentError as InstrumentError,
    RunFileError as RunFileError,
)
from .device.coupling import attach_coupling as attach_coupling
from .device.programmed_matrix import program_matrix as program_matrix
from .device.reservoir import Reservoir as Reservoir
from .drivers.arrays.array_log import read_array_log as read_array_log
from .drivers.arrays.callables import crossbar_from_callables as crossbar_from_callables
from .drivers.bench.callables import bench_from_callables as bench_from_callables
from .drivers.bench.station_controls import attach_control as attach_control
from .drivers.controls.callables import (
    build_callable_control as build_callable_control,
    build_pymeasure_control as build_pymeasure_control,
    build_qcodes_control as build_qcodes_control,
)
from .drivers.parallel.arrays import bench_from_arrays as bench_from_arrays
from .drivers.parallel.cameras import (
    open_pymmcore_bench as open_pymmcore_bench,
    open_slmsuite_bench as open_slmsuite_bench,
)
from .drivers.parallel.daqmx import open_nidaqmx_bench as open_nidaqmx_bench
from .drivers.reservoirs.callables import reservoir_from_callable as reservoir_from_callable
from .experiments.esn.noise import esn_noise as esn_noise, esn_noise_study as esn_noise_study
from .experiments.esn.reservoirs import (
    band_matrix as band_matrix,
    random_matrix as random_matrix,
    ring_matrix as ring_matrix,
    uniform_matrix as uniform_matrix,
)
from .experiments.esn.tasks.budget import noise_budget as noise_budget
from .experiments.esn.tasks.classification import classify_sequences as classify_sequences
from .experiments.esn.tasks.generation import generate_series as generate_series
from .experiments.esn.tasks.mitigation import compare_remedies as compare_remedies
from .experiments.esn.tasks.sequence_file import load_sequences as load_sequences
from .experiments.esn.tasks.series import Series as Series
from .experiments.esn.tasks.series_file import load_task as load_task
from .experiments.esn.tasks.task import esn_task as esn_task
from .experiments.esn.tasks.tolerance import noise_tolerance as noise_tolerance
from .experiments.esn.theory.prediction import predict_noise as predict_noise
from .experiments.recordings.acquisition import record_states as record_states
from .experiments.recordings.capacity import measure_capacity as measure_capacity
from .experiments.recordings.consistency import measure_consistency as measure_consistency
from .experiments.recordings.loading import load_recording as load_recording
from .experiments.recordings.rank import measure_rank as measure_rank
from .experiments.recordings.recording import Recording as Recording
from .experiments.recordings.score import score_states as score_states
from .experiments.weights.analog import analog_inference as analog_inference
from .experiments.weights.budget import inference_budget as inference_budget
from .experiments.weights.digital_layers import select_digital_layers as select_digital_layers
from .experiments.weights.sweep import weight_sweep as weight_sweep
from .inference.datasets import (
    black_on_white as black_on_white,
    bundled_lenet as bundled_lenet,
    load_images as load_images,
)
from .inference.images import prepare_images as prepare_images
from .inference.layers import list_layers as list_layers
from .inference.network import classify as classify
from .plotting.saving import save_figure as save_figure
from .tabular.arrays import read_arrays as read_arrays
from .tabular.reader import read_table as read_table
from .workflows.comparison.run import compare as compare
from .workflows.devices import open_device as open_device
from .workflows.resumption import resume as resume
from .workflows.runs import load_run as load_run
from .workflows.studies.esn.reproduce import reproduce_esn as reproduce_esn
from .workflows.studies.lenet.reproduce import reproduce_lenet as reproduce_lenet
from .workflows.sweeps.run import sweep as sweep
