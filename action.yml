name: vramscope
description: Compare a PyTorch program's GPU memory before and after a pull request, with no GPU
branding: { icon: cpu, color: green }

inputs:
  command:
    description: The program, such as `python train.py`. Its packages and vramscope must be installed.
    required: true
  gpu:
    description: The virtual card, such as `a100-80gb`
    required: true
  budget:
    description: The most that the allocated peak may grow, such as `10%` or `500MiB`
    default: 5%
  flags:
    description: More flags of `vramscope gate`
    default: --steps 3
  base:
    description: The commit to compare with
    default: ${{ github.event.pull_request.base.sha || github.event.before }}

runs:
  using: composite
  steps:
    - shell: bash
      env:
        COMMAND: ${{ inputs.command }}
        GPU: ${{ inputs.gpu }}
        BUDGET: ${{ inputs.budget }}
        FLAGS: ${{ inputs.flags }}
        BASE: ${{ inputs.base }}
      run: |
        git cat-file -e "$BASE" 2>/dev/null || git fetch --quiet --depth=1 origin -- "$BASE"
        read -ra flags <<<"$FLAGS"
        vramscope gate "$BASE" --gpu "$GPU" --budget "$BUDGET" --markdown "$GITHUB_STEP_SUMMARY" "${flags[@]}" \
          -- bash -c "$COMMAND"
