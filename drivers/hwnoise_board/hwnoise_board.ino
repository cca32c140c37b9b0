// Makes an Arduino Uno or Nano the source and the meter of an hwnoise bench.
//
//   pin 10, 11, 13 -> CS, SDI and SCK of an MCP4921 DAC, with LDAC to ground and VREF to 5 V
//   DAC output     -> the circuit's input, and 10 kOhm to ground: a DAC that is shut down presents 500 kOhm
//   pin 7          -> the circuit's enable, high while the output is on; give it a pull-down resistor
//   A0             <- the circuit's output
#include <SPI.h>

#include "protocol.h"

const uint8_t kSelectPin = 10, kEnablePin = 7, kReadPin = A0;

struct UnoPins {
  static const uint16_t kDacTop = 4095, kAdcTop = 1023;
  static const uint16_t kShortestSlot = 250, kReadTime = 140;  // microseconds

  // Logged with every run; it must hold no comma.
  static const char* name() { return "uno"; }
  static uint32_t microseconds() { return micros(); }
  static uint16_t read() { return analogRead(kReadPin); }
  static void send(const uint8_t* data, uint16_t length) { Serial.write(data, length); }

  static void drive(bool on, uint16_t level) {
    const uint16_t kUnitGain = 1 << 13, kActive = 1 << 12;
    // Shut down, the DAC is pulled to 0 V, which an amplifier may turn into its lowest level: disable first.
    if (!on) digitalWrite(kEnablePin, LOW);
    digitalWrite(kSelectPin, LOW);
    SPI.transfer16(on ? kUnitGain | kActive | level : kUnitGain);
    digitalWrite(kSelectPin, HIGH);
    if (on) digitalWrite(kEnablePin, HIGH);
  }
};

Protocol<UnoPins> protocol;

void setup() {
  pinMode(kEnablePin, OUTPUT);
  SPI.begin();
  SPI.beginTransaction(SPISettings(8000000, MSBFIRST, SPI_MODE0));
  // A reset floats the pins, but the DAC keeps its last level until it is told otherwise.
  UnoPins::drive(false, 0);
  Serial.begin(115200);
}

void loop() {
  if (Serial.available()) protocol.receive(Serial.read());
  protocol.poll_watchdog();
}
