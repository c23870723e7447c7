//! Convolutions, as cuDNN and PyTorch's depthwise kernels run them.

use vramscope_protocol::work::{Convolution, Precision};

use crate::{KernelTime, Model, Spread, constants::Pass, overlapped, rates::Flops, round_up, width};

/// In channels.
const NARROWEST_TILE: f64 = 32.0;
/// cuDNN picks among hundreds of engines, so it is less regular than cuBLAS.
const WIDER: f64 = 1.15;

/// What one kernel finds, or finds the gradient of.
#[derive(Clone, Copy, PartialEq)]
enum Operand {
    Output,
    Input,
    Weight,
}

impl Model<'_> {
    pub(crate) fn convolution(&self, convolution: &Convolution) -> KernelTime {
        let Convolution { finds_output, finds_input, finds_weight, .. } = *convolution;
        let all =
            [(finds_output, Operand::Output), (finds_input, Operand::Input), (finds_weight, Operand::Weight)];
        let (sizes, mut seconds, mut passes) = (Sizes::of(convolution), 0.0, 0.0);
        for (_, found) in all.into_iter().filter(|(is_found, _)| *is_found) {
            let is_depthwise = sizes.inputs == 1.0 && sizes.groups > 1.0;
            let time = if is_depthwise { Self::depthwise } else { Self::implicit_product };
            seconds += self.pass(found).latency + time(self, convolution, &sizes, found);
            passes += 1.0;
        }
        let peak_compute =
            2.0 * sizes.output_pixels * sizes.weights / self.rates.flops(convolution.precision).peak;
        let time = self.on_card(seconds, passes * peak_compute, passes * sizes.bytes);
        KernelTime { spread: Spread::both_ways(time.spread.high * WIDER), ..time }
    }

    /// cuDNN's engines for these differ so much that real ones often fall outside their range.
    pub(crate) fn is_irregular(&self, convolution: &Convolution) -> bool {
        let is_aligned =
            [convolution.input_channels, convolution.output_channels].iter().all(|it| it % 8 == 0);
        convolution.groups > 1 || !is_aligned || !self.rates.flops(convolution.precision).on_tensor_cores
    }

    fn pass(&self, found: Operand) -> &Pass {
        let constants = &self.constants.convolution;
        match found {
            Operand::Output => &constants.output,
            Operand::Input => &constants.input,
            Operand::Weight => &constants.weight,
        }
    }

    fn depthwise(&self, convolution: &Convolution, sizes: &Sizes, found: Operand) -> f64 {
        let pass = self.pass(found);
        let cycles = if convolution.is_channels_last {
            sizes.output_pixels * sizes.weights / pass.depthwise_last
        } else {
            // A thread for each element of the input tries every tap, even those that a stride skips.
            let pixels = if found == Operand::Input { sizes.input_pixels } else { sizes.output_pixels };
            pixels * sizes.groups * sizes.outputs * (sizes.taps + pass.depthwise_place) / pass.depthwise_first
        };
        let memory = sizes.bytes / (self.rates.bandwidth * pass.depthwise_bandwidth);
        overlapped(cycles / self.rates.cycles(), memory, self.constants.cuda_cores.overlap)
    }

    fn implicit_product(&self, convolution: &Convolution, sizes: &Sizes, found: Operand) -> f64 {
        let (constants, pass) = (&self.constants.convolution, self.pass(found));
        // Between its convolutions a network mostly moves memory, so the card does not reach its power limit.
        let mut flops = Flops { sustained: 1.0, ..self.rates.flops(convolution.precision) };
        if found == Operand::Weight
            && convolution.precision == Precision::Tf32
            && self.rates.capability.0 == 9
        {
            flops.reached = flops.reached.min(constants.tf32_weight_per_cycle * self.rates.cycles());
        }
        let (read, written) = match found {
            Operand::Input => (sizes.outputs, sizes.inputs),
            _ => (sizes.inputs, sizes.outputs),
        };
        let (share, read) = match flops.on_tensor_cores {
            true => (pass.tensor_cores, read.max(pass.fewest_channels)),
            false => (pass.cuda_cores, read),
        };
        let (rows, sum) = (sizes.output_pixels * sizes.groups, read * sizes.taps);
        let tiles = rows * round_up(written, NARROWEST_TILE) + self.idle_outputs(flops);
        // Each tap reads the image again, so with few channels to write, the kernel waits for its cache.
        let gathering = rows * sum * width(convolution.precision) / (pass.gathered * self.rates.cycles());
        let compute = gathering.max(self.tiled(tiles, sum, flops) / share);
        let copy = sizes.bytes / self.rates.bandwidth;
        let kernel = overlapped(compute, copy / pass.bandwidth, self.curve(flops).overlap);

        // This one is a matrix product in either layout.
        let is_product =
            sizes.taps == 1.0 && sizes.groups == 1.0 && sizes.input_pixels == sizes.output_pixels;
        if !flops.on_tensor_cores || convolution.is_channels_last || is_product {
            return kernel;
        }
        kernel + constants.transpose_latency + 2.0 * copy * constants.transpose
    }
}

struct Sizes {
    input_pixels: f64,
    output_pixels: f64,
    groups: f64,
    /// The channels of one group.
    inputs: f64,
    outputs: f64,
    taps: f64,
    weights: f64,
    /// Of the three operands.
    bytes: f64,
}

impl Sizes {
    fn of(it: &Convolution) -> Self {
        let [input_pixels, output_pixels, groups, taps] =
            [it.input_pixels, it.output_pixels, it.groups, it.taps].map(|size| size as f64);
        let [inputs, outputs] = [it.input_channels, it.output_channels].map(|size| size as f64 / groups);
        let weights = groups * inputs * outputs * taps;
        let elements = weights + groups * (input_pixels * inputs + output_pixels * outputs);
        let bytes = elements * width(it.precision);
        Self { input_pixels, output_pixels, groups, inputs, outputs, taps, weights, bytes }
    }
}
